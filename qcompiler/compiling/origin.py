"""What a context was compiled from, so that its report can compile it again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.manifest import Manifest
from qcompiler.tflite.reader import ModelSource

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


@dataclass(frozen=True)
class SourceModel:
    source: "ModelSource | ModuleOp"
    name: str
    options: CompileOptions
    registry: Registry

    @property
    def most_tcm_bytes(self) -> int:
        return self.options.chip.machine.tcm_bytes

    def recompile(
        self, watch: Callable[[str, Any], None] | None = None, vtcm_mb: float | None = None
    ) -> Manifest:
        from qcompiler.compiling.driver import compile_npu_share, resized  # They import xDSL.

        options = replace(self.options, dump_ir=None, vtcm_mb=vtcm_mb or self.options.vtcm_mb)
        source = resized(self.source, self.name, options, self.registry)
        blob, _ = compile_npu_share(source, options, self.registry, Hooks(watch=watch))
        return blob.manifest
