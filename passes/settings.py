"""What a compile is asked for. It travels on the module, so that any pass can run alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import ValidationError, convert
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FloatAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    UnitAttr,
    f64,
    i1,
    i64,
)
from xdsl.ir import Attribute

from qcompiler.dialects.attributes import Packages, PackagesAttr
from qcompiler.errors import OptionError
from qcompiler.limits import MAX_TENSOR_BYTES
from qcompiler.qhpi import Machine
from qcompiler.qhpi.package import Registry


class Settings(NamedTuple):
    machine: Machine
    backend: str = "htp"
    precision: str = "fp16"
    """fp16; quantized, which leaves floats to the CPU; or fp32, on the GPU."""
    options: Mapping[str, int] = {}
    """What packages read through `option_int`."""
    skip_ops: tuple[str, ...] = ()
    skip_nodes: tuple[int, ...] = ()
    """Of the main subgraph."""
    max_partitions: int = 0
    """For each subgraph; 0 sets no limit."""
    failures: tuple[tuple[int, int, str, str], ...] = ()
    """The nodes that an earlier attempt could not compile: subgraph, node, rule and offense."""
    tile_counts: tuple[int, ...] = ()
    """For checking ops: how many tiles to ask for along each of the last dimensions."""
    runtime: str = "qnn"
    """Whose rules decide what is delegated: litert, qnn-delegate or qnn."""
    is_resized: bool = False
    """Whether the inputs have other shapes than the file's, so that its other shapes are stale."""

    @property
    def floats(self) -> bool:
        """Whether float arithmetic is delegated."""
        return self.precision != "quantized" and self.machine.has_fp16

    @property
    def tiling_bytes(self) -> int:
        """What one tile's operands should fit in, so that the next tile's can be on their way."""
        return self.machine.tcm_bytes // 2 if self.has_tcm else MAX_TENSOR_BYTES

    @property
    def has_tcm(self) -> bool:
        """The GPU has none: it runs whole ops, in DDR."""
        return self.backend != "gpu"


def configure(module: ModuleOp, settings: Settings, registry: Registry) -> None:
    fields = settings._asdict() | {"machine": settings.machine._asdict()}
    module.attributes["qhpi.settings"] = attribute_of(fields)
    module.attributes["qhpi.packages"] = PackagesAttr(Packages(tuple(registry.packages), registry))


def settings_of(module: ModuleOp) -> Settings | None:
    attribute = module.attributes.get("qhpi.settings")
    if attribute is None:
        return None
    try:
        fields = plain_of(attribute)
        return convert(Settings(**fields | {"machine": Machine(**fields["machine"])}), Settings)
    except (KeyError, TypeError, ValidationError) as error:
        raise OptionError(f"the module's qhpi.settings are invalid: {error}") from None


def configuration(module: ModuleOp) -> tuple[Settings, Registry]:
    settings, packages = settings_of(module), module.attributes.get("qhpi.packages")
    if settings is None or not isinstance(packages, PackagesAttr) or not packages.data.registry:
        raise OptionError("this pass needs a target and op packages: run it with qcompiler-opt")
    return settings, packages.data.registry


def attribute_of(value: Any) -> Attribute:
    match value:
        case None:
            return UnitAttr()
        case int():
            return IntegerAttr(int(value), i1 if isinstance(value, bool) else i64)
        case float():
            return FloatAttr(value, f64)
        case str():
            return StringAttr(value)
        case Mapping():
            return DictionaryAttr({key: attribute_of(item) for key, item in value.items()})
    return ArrayAttr(map(attribute_of, value))


def plain_of(attribute: Any) -> Any:
    match attribute:
        case IntegerAttr() | FloatAttr():
            return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data
        case DictionaryAttr():
            return {key: plain_of(item) for key, item in attribute.data.items()}
        case ArrayAttr():
            return tuple(map(plain_of, attribute.data))
    return getattr(attribute, "data", None)
