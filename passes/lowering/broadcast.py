"""What the elementwise lowerings share: broadcasting, rules, and folding."""

from collections.abc import Callable

import numpy as np

from qcompiler.errors import ModelError
from qcompiler.passes.lowering.builder import Builder, edge_definition, is_signed_byte
from qcompiler.passes.lowering.framework import Rule
from qcompiler.passes.lowering.operands import check
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import first_offender, one_of, operands
from qcompiler.qhpi import Array, OpRef, OutputDef, Shape
from qcompiler.tflite.records import DTYPES, Node, Tensor


def broadcast_shapes(count: int | None) -> Callable[[Node], list[Shape]]:
    """Make the `shapes` of an op with `count` inputs, or with any number."""

    def shapes(node: Node) -> list[Shape]:
        wanted = count or max(len(node.inputs), 1)
        given = len(node.inputs), len(node.outputs)
        check(node, given == (wanted, 1), f"it takes {wanted} inputs and gives one result")
        own = [node.input(position).shape for position in range(wanted)]
        if len(distinct := {*own} - {()}) == 1:
            return [*distinct]
        rank, shape = max(map(len, own)), []
        for sizes in zip(*((1,) * (rank - len(each)) + each for each in own), strict=True):
            size, *others = {*sizes} - {1} or {1}
            if others:
                listed = " and ".join(map(str, own))
                raise ModelError(f"{node}: the shapes {listed} do not broadcast")
            shape.append(size)
        return [tuple(shape)]

    return shapes


def aligned(builder: Builder, node: Node, value: OpRef) -> OpRef:
    """Give an operand the rank of the node's result."""
    return reshaped(
        builder, value, (1,) * (len(node.output.shape) - len(value.shape)) + value.shape
    )


def scalar(builder: Builder, value: float) -> OpRef:
    return builder.constant(np.array(value, np.float32))


def static_cast(builder: Builder, value: OpRef, result: OutputDef, unsigned: bool = False) -> OpRef:
    """Convert stored values as C does."""
    inputs = [value, builder.parameter(unsigned)]
    return builder.op("q::StaticCast", inputs, result.with_shape(value.shape))


def own_values(builder: Builder, tensor: Tensor) -> OpRef:
    """Return a tensor with the values that LiteRT stores: not raised by 128, nor rounded."""
    value = builder.unrounded(tensor)
    return builder.cast(value, edge_definition(tensor)) if is_signed_byte(tensor) else value


def of_own_values(builder: Builder, value: OpRef, tensor: Tensor) -> OpRef:
    """The reverse of `own_values`."""
    return builder.cast(value, builder.definition(tensor)) if is_signed_byte(tensor) else value


def folding(compute: Callable[..., Array | None]) -> Callable[[Node], list[Array] | None]:
    """Make a `fold` of `compute(node, *arrays)`."""

    def fold(node: Node) -> list[Array] | None:
        arrays, dtype = [t.values for t in node.present_inputs], DTYPES[node.output.type]
        with np.errstate(all="ignore"):
            result = compute(node, *arrays)
            return None if result is None else [np.asarray(result).astype(dtype, copy=False)]

    return fold


def result_type(*allowed: str) -> Rule:
    return one_of(allowed, "result", lambda node: node.outputs)


def quantized(*types: str) -> Rule:
    """Tensors of these types must have one scale."""

    def offense(tensor: Tensor) -> str | None:
        if tensor.quantization and tensor.quantization.per_channel:
            return "has several scales"
        return "has no scale" if tensor.type in types and not tensor.quantization else None

    return Rule(
        "one-scale",
        f"Tensors of {', '.join(types).lower()} must be quantized, with one scale each.",
        "Quantize the operands and the result per tensor.",
        first_offender(operands, offense),
    )
