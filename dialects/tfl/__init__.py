"""The `tfl` dialect: a TFLite model, with nothing lost. `docs/ir.md` describes it.

The class of a builtin, such as `Conv2DOp`, is made when it is first asked for.
"""

from functools import cache
from typing import Any

from xdsl.ir import Dialect

from qcompiler.dialects.tfl.nodes import BUILTINS, CustomOp, NodeOp, OpaqueOp, op_class
from qcompiler.dialects.tfl.ops import (
    ConstantOp,
    EmptyOp,
    NoValueOp,
    PartitionOp,
    ReturnOp,
    SignatureOp,
    SubgraphOp,
    type_of,
    values_of,
)
from qcompiler.dialects.tfl.types import NamesAttr, PackedAttr, TensorType

__all__ = [
    "ConstantOp",
    "CustomOp",
    "EmptyOp",
    "NoValueOp",
    "NodeOp",
    "OpaqueOp",
    "PartitionOp",
    "ReturnOp",
    "SignatureOp",
    "SubgraphOp",
    "TensorType",
    "op_class",
    "type_of",
    "values_of",
]

_BY_CLASS_NAME = {f"{op.replace('_', '')}OP": op for op in BUILTINS}


@cache
def _dialect() -> Dialect:
    structure = [SubgraphOp, SignatureOp, ConstantOp, EmptyOp, NoValueOp, PartitionOp, ReturnOp]
    ops: list[Any] = [*structure, CustomOp, OpaqueOp, *map(op_class, BUILTINS)]
    return Dialect("tfl", ops, [TensorType, PackedAttr, NamesAttr])


def __getattr__(name: str) -> Any:
    if name == "TFL":
        return _dialect()
    if name.endswith("Op") and name.upper() in _BY_CLASS_NAME:
        return op_class(_BY_CLASS_NAME[name.upper()])
    raise AttributeError(f"the tfl dialect has no {name}")
