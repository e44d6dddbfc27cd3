"""The nodes whose shapes LiteRT calls dynamic, though no input's values can change them."""

from collections.abc import Iterable, Sequence

from qcompiler.tflite.records import Node, Subgraph, Tensor

# The ops whose result's shape depends on the values of some inputs, and the one input whose
# values play no part in it.
_DATA_INPUT = {
    **dict.fromkeys(("RESHAPE", "EXPAND_DIMS", "BROADCAST_TO", "TILE", "TRANSPOSE"), 0),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE", "SPLIT_V", "PAD", "PADV2", "MIRROR_PAD"), 0),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "MEAN", "SUM"), 0),
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND", "ONE_HOT"), 0),
    "SPLIT": 1,
    "FILL": 1,
    "TRANSPOSE_CONV": 2,
}
_RANDOM_OPS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
# What loops are mostly made of. The values of these ops' inputs play no part in any shape.
_PLAIN_OPS = frozenset({
    "ABS", "ADD", "ADD_N", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CAST", "CONCATENATION", "CONV_2D",
    "DEPTHWISE_CONV_2D", "DEQUANTIZE", "DIV", "DYNAMIC_UPDATE_SLICE", "EQUAL", "EXP", "FLOOR_DIV",
    "FLOOR_MOD", "FULLY_CONNECTED", "GATHER", "GATHER_ND", "GELU", "GREATER", "GREATER_EQUAL",
    "LESS", "LESS_EQUAL", "LOG", "LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "LOGISTIC", "MAXIMUM",
    "MAX_POOL_2D", "MINIMUM", "MUL", "NEG", "NOT_EQUAL", "PACK", "QUANTIZE", "RANK", "RELU",
    "RELU6", "RSQRT", "SELECT", "SELECT_V2", "SHAPE", "SOFTMAX", "SQRT", "SQUARE", "SQUEEZE", "SUB",
    "TANH", "UNPACK", "ZEROS_LIKE",
})  # fmt: skip


def settled_nodes(subgraph: Subgraph, subgraphs: Sequence[Subgraph]) -> set[Node]:
    """Return the nodes whose size operands are computed from shapes and constants alone."""
    settled, fixed = _trace(subgraph, ())
    loops = (node for node in subgraph.nodes if node.op == "WHILE")
    return settled | {loop for loop in loops if _is_settled_loop(loop, fixed, subgraphs)}


def _trace(subgraph: Subgraph, given: Iterable[Tensor]) -> tuple[set[Node], set[Tensor]]:
    """Return the settled nodes, and the tensors whose values are the same in every run."""
    fixed = {*given, *(tensor for tensor in subgraph.tensors if tensor.data is not None)}
    settled = set()
    for node in subgraph.nodes:
        varying = [at for at, tensor in enumerate(node.inputs) if tensor and tensor not in fixed]
        if node.is_custom or node.called_subgraphs or node.op in _RANDOM_OPS:
            continue
        if node.op in ("SHAPE", "RANK") or (node.inputs and not varying):
            fixed.update(node.outputs)
        if not varying or varying == [_DATA_INPUT.get(node.op)]:
            settled.add(node)
    return settled, fixed


def _is_settled_loop(loop: Node, fixed: set[Tensor], subgraphs: Sequence[Subgraph]) -> bool:
    """Tell whether the turns of a loop, and every shape in them, rest on its counters alone."""
    if not all(0 <= index < len(subgraphs) for index in loop.called_subgraphs):
        return False
    test, body = (subgraphs[index] for index in loop.called_subgraphs)
    if not len(loop.inputs) == len(test.inputs) == len(body.inputs) == len(body.outputs):
        return False
    counters = {at for at, tensor in enumerate(loop.inputs) if tensor in fixed}
    while True:
        settled, steady = _trace(body, (body.inputs[at] for at in counters))
        if not (tainted := {at for at in counters if body.outputs[at] not in steady}):
            break
        counters -= tainted
    settled_tests, known = _trace(test, (test.inputs[at] for at in counters))
    others = {*body.nodes, *test.nodes} - settled - settled_tests
    return known >= {*test.outputs} and all(n.op in _PLAIN_OPS and not n.is_custom for n in others)
