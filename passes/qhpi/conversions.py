"""Casts around a package's op whose kernels ask for types that lowering does not give.

    %y = qhpi.op "acme::Op"(%x) : !qhpi.tensor<...xqint16, 0, 0.5>
becomes, for a kernel of QUINT16,
    %a = qhpi.op "q::QNN_Cast"(%x) : !qhpi.tensor<...xquint16, 32768, 0.5>
    %b = qhpi.op "acme::Op"(%a) : !qhpi.tensor<...xquint16, 32768, 0.5>
    %y = qhpi.op "q::QNN_Cast"(%b) : !qhpi.tensor<...xqint16, 0, 0.5>
"""

from collections.abc import Sequence

from qcompiler.passes.qhpi.graph.nodes import Node
from qcompiler.qhpi import ElementType, Kernel, Op, OpRef, OutputDef

CAST = "q::QNN_Cast"
_OFFSETS = {
    (ElementType.QINT16, ElementType.QUINT16): 1 << 15,
    (ElementType.QUINT8, ElementType.QINT8): -(1 << 7),
    (ElementType.FLOAT16, ElementType.FLOAT32): 0,
}
"""For each type and one that holds all of its values, what is added to a stored value."""
SOURCE_TYPES = {wanted: given for given, wanted in _OFFSETS}


def convert_for_kernels(op: Node) -> Op:
    """Take the types of the first kernel that casts can serve, unless one needs none."""
    given = [value.definition for value in op.operands + op.results]
    options = [own for kernel in op.info.kernels if (own := _wanted(op, kernel))]
    if not options or given in options:
        return op
    wanted, count = options[0], len(op.operands)
    inputs = [_cast(op, *pair) for pair in zip(op.operands, wanted, strict=False)]
    made = op.create(op.kind, inputs, wanted[count:])
    return op.create_multi_output(
        [_cast(op, *pair) for pair in zip(made.results, given[count:], strict=True)]
    )


def cancel_casts(op: Node) -> Op | OpRef:
    """Join a cast to the one back from a package's op, so that its results are not rounded."""
    back = op.operands[0].op
    if back.kind != CAST or back.operands[0].definition != op.results[0].definition:
        return op
    return back.operands[0] if back.operands[0].op.is_plugin_op else op


def _wanted(op: Node, kernel: Kernel) -> Sequence[OutputDef] | None:
    """Counts may differ until `build_tile` has added its parameters, so they play no part."""
    wanted = []
    for values, signatures in ((op.operands, kernel.inputs), (op.results, kernel.outputs)):
        for position, value in enumerate(values):
            own = (
                signatures[min(position, len(signatures) - 1)].element_type if signatures else None
            )
            element, shape, quant = definition = value.definition
            if own not in (None, ElementType.ANY, element) and element.size:
                if own is None or (offset := _OFFSETS.get((element, own))) is None:
                    return None
                shifted = quant._replace(zero_offset=quant.zero_offset + offset)
                definition = OutputDef(own, shape, shifted)
            wanted.append(definition)
    return wanted


def _cast(op: Op, value: OpRef, definition: OutputDef) -> OpRef:
    """A value that was itself cast from that type is taken as it was, unrounded."""
    if value.definition == definition:
        return value
    if value.op.name == CAST and value.op.inputs[0].definition == definition:
        return value.op.inputs[0]
    return op.create(CAST, [value], [definition]).reference()
