"""What a context was compiled from, so that its report can compile it again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.manifest import Manifest
from qcompiler.tflite.reader import ModelSource

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from qcompiler.report.analysis import Analysis
    from qcompiler.report.origin import Remedy, Repairs


@dataclass(frozen=True)
class SourceModel:
    source: "ModelSource | ModuleOp"
    name: str
    options: CompileOptions
    registry: Registry

    @property
    def most_tcm_bytes(self) -> int:
        return self.options.chip.machine.tcm_bytes

    def remedies(self, analysis: "Analysis", thorough: bool) -> Iterable["Remedy"]:
        from qcompiler.compiling.remedies import remedies

        return remedies(self, analysis, thorough)

    @cached_property
    def repairs(self) -> "Repairs":
        """What `optimize` would do is the same for every signature, and slow to find."""
        from qcompiler.compiling.remedies import repairs_of

        return repairs_of(self)

    def recompile(
        self, watch: Callable[[str, Any], None] | None = None, **changes: Any
    ) -> Manifest:
        from qcompiler.compiling.driver import compile_npu_share, resized  # They import xDSL.

        options = replace(self.options, dump_ir=None, **changes)
        source = resized(self.source, self.name, options, self.registry)
        blob, _ = compile_npu_share(source, options, self.registry, Hooks(watch=watch))
        return blob.manifest
