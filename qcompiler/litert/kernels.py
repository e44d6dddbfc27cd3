"""Chooses LiteRT's kernels node by node, where its resolvers choose for a whole interpreter."""

from collections.abc import Callable, Sequence
from functools import cache

from qcompiler.litert import structs
from qcompiler.litert.bridge import Delegate, PartitionKernel
from qcompiler.litert.corrections import address_of, correct_kernels
from qcompiler.litert.graph import DelegateParams, LiveGraph
from qcompiler.litert.interpreter import open_interpreter
from qcompiler.tflite.schema import FILE_IDENTIFIER, OPERATORS, RUNTIME_TYPES

UNPACKING_OPS = ("DEQUANTIZE", "DENSIFY")
_QUANTIZED = ("INT8", "UINT8", "INT16")
_KNOWN_BY_CODE = ("CUSTOM", "DELEGATE", "WHILE", "IF", "READ_VARIABLE", "DENSIFY", "STABLEHLO")
"""LiteRT and XNNPACK must still recognize these, and none does arithmetic of its own."""


class Visitor(Delegate):
    """A delegate that takes no node: being one is the only way to reach the nodes' kernels."""

    def __init__(self, visit: Callable[[LiveGraph], object]) -> None:
        super().__init__("qcompiler")
        self._visit = visit

    def choose_nodes(self, graph: LiveGraph) -> list[int]:
        self._visit(graph)
        return []

    def create_kernel(self, graph: LiveGraph, params: DelegateParams) -> PartitionKernel:
        raise NotImplementedError


class KernelChoice(Visitor):
    """Gives integer nodes the reference's kernels, in an interpreter with the default ones.

    It renames those nodes, so it must follow any delegate that reads them.
    """

    def __init__(self) -> None:
        super().__init__(_choose)


def hide_from_xnnpack(registration: structs.TfLiteRegistration) -> None:
    """XNNPACK comes last, and passes over a custom op that it does not know."""
    if (op := OPERATORS[registration.builtin_code]) != "CUSTOM":
        registration.builtin_code, registration.custom_name = OPERATORS.index("CUSTOM"), _name(op)


@cache
def _name(op: str) -> bytes:
    """LiteRT keeps only a pointer to it."""
    return op.encode()


def _choose(graph: LiveGraph) -> None:
    nodes = graph.node_indices()
    integer = [graph.node_and_registration(n)[1] for n in nodes if _is_integer(graph, n)]
    for own in integer:
        reference = _reference_kernel(own.builtin_code)
        if reference and address_of(reference.init) == address_of(own.init):
            own.prepare, own.invoke = reference.prepare, reference.invoke
            own.inplace_operator = reference.inplace_operator
    correct_kernels(graph, nodes)
    for own in (*integer, *_unpacking_outputs(graph, nodes)):
        hide_from_xnnpack(own)


def _unpacking_outputs(graph: LiveGraph, nodes: Sequence[int]) -> list[structs.TfLiteRegistration]:
    """XNNPACK never writes the constants that it unpacks, even if they are outputs."""
    unpacking = [graph.node_and_registration(n) for n in nodes if graph.op_name(n) in UNPACKING_OPS]
    if not unpacking:
        return []
    outputs = {index for whole in graph.preview(nodes) for index in whole.output_tensors}
    return [kernel for node, kernel in unpacking if outputs & {*structs.ints(node.outputs)}]


def _is_integer(graph: LiveGraph, index: int) -> bool:
    node, registration = graph.node_and_registration(index)
    if OPERATORS[registration.builtin_code].startswith(_KNOWN_BY_CODE):
        return False
    inputs, outputs = (
        [graph.context.tensors[at] for at in structs.ints(side) if at >= 0]
        for side in (node.inputs, node.outputs)
    )
    is_sparse = any(tensor.sparsity for tensor in inputs)  # The reference kernels lack that form.
    deciding = outputs
    # The last bit of a dequantized activation decides ties when it is quantized again.
    if OPERATORS[registration.builtin_code] == "DEQUANTIZE":
        deciding = [t for t in inputs if t.allocation_type != structs.Allocation.CONSTANT]
    return not is_sparse and any(RUNTIME_TYPES[tensor.type] in _QUANTIZED for tensor in deciding)


@cache
def _reference_kernel(code: int) -> structs.TfLiteRegistration | None:
    """Take an op's kernel out of an interpreter of one node, if the reference has one."""
    found = []

    def copy(graph: LiveGraph) -> None:
        found.append(structs.TfLiteRegistration.from_buffer_copy(graph.node_and_registration(0)[1]))

    try:
        open_interpreter(_model_of_one_node(code), "reference", [Visitor(copy)])
    except (RuntimeError, ValueError):
        return None
    return found[0]


def _model_of_one_node(code: int) -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    operator_code = schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
    graph = schema.SubGraphT(tensors=[schema.TensorT()], operators=[schema.OperatorT(outputs=[0])])
    model = schema.ModelT(3, [operator_code], [graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), FILE_IDENTIFIER)
    return bytes(builder.Output())
