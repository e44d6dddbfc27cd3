"""What makes the plugin's compile fail as a whole, and what it compiles and then gets wrong."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qcompiler.passes.lowering.rules import operands
from qcompiler.passes.tfl.plugin.forms import FLOATS, is_per_channel, kind_of
from qcompiler.passes.tfl.plugin.selection import Selection
from qcompiler.runtime.manifest import Obstacle, Refusal
from qcompiler.tflite.records import DTYPES, Model, Node, Tensor
from qcompiler.tflite.schema import COMPOSITE


class Kind(NamedTuple):
    requirement: str
    remedy: str
    evidence: str = "the compiler"
    lifted: str = ""


_BOTH = "LiteRT's source, the compiler"
KINDS = {
    "variable-tensor": Kind(
        "The model must have no variable tensors, and no op with intermediate ones.",
        "Export recurrent layers unrolled, and pass their state in and out of the model.",
        _BOTH,
    ),
    "tensor-type": Kind(
        "No node may use a resource, string, complex, bfloat16 or uint4 tensor, even on the CPU.",
        "Move that part out of the model, pass state as inputs, or store weights in another type.",
        _BOTH,
    ),
    "blockwise-scales": Kind(
        "Weights must not be quantized in blocks.",
        "Quantize with a scale for each channel, and quantize the activations too.",
        _BOTH,
        "LiteRT pull request 9944, which is open, adds them.",
    ),
    "per-channel-dequantize": Kind(
        "A DEQUANTIZE must not have a scale for each channel, as weight-only quantization has.",
        "Store the weights as float16, give them one scale, or quantize the activations too.",
        lifted="LiteRT pull request 9945, which is open, folds such a node.",
    ),
    "int2-per-channel": Kind(
        "2-bit weights must not have a scale for each channel.", "Store the same values as int4."
    ),
    "empty-tensor": Kind(
        "A node on the NPU must have no tensor without elements.",
        "Remove the empty tensor from the model.",
    ),
    "float-cumsum": Kind(
        "A CUMSUM of floats must be neither exclusive nor reversed.",
        "Subtract the input, or put REVERSE_V2 around a plain CUMSUM.",
    ),
    "constant-extreme": Kind(
        "An 8-bit MAXIMUM or MINIMUM must not have a constant of its result's shape and scale.",
        "Give the constant a shape that broadcasts, or a scale of its own.",
    ),
    "broadcast-select": Kind(
        "A SELECT must not broadcast an input of its partition that has several int16 values, or "
        "int8 ones as its first choice alone. A DYNAMIC_UPDATE_SLICE is such a SELECT.",
        "Put a BROADCAST_TO in front of the SELECT.",
    ),
    "gather-nd-rank": Kind(
        "The indices and the result of a GATHER_ND must have at most 4 dimensions.",
        "Flatten the indices to a list of coordinates, and RESHAPE the result.",
    ),
    "sliding-window": Kind(
        "A STRIDED_SLICE must not be `[:, n:, :, :]` of an int8 or int16 CONCATENATION that "
        "appends one row, as in streaming models.",
        "Use a SLICE, or give the STRIDED_SLICE no masks.",
    ),
    "tensor-names": Kind(
        "The inputs and outputs of a partition must have names that differ, punctuation aside.",
        "Give every tensor a name of its own.",
        _BOTH,
    ),
    "constant-partition": Kind(
        "A partition must read something besides constants.",
        "Fold its nodes into the constants that they give.",
    ),
    "shared-composite-body": Kind(
        "No two composites may share a body.",
        "Give each a copy of the body, or inline them.",
        _BOTH,
    ),
    "signature-mismatch": Kind(
        "A signature must name as many inputs and outputs as its subgraph has.",
        "List each of the subgraph's inputs and outputs once, and name them all.",
        _BOTH,
    ),
}
MISCOMPUTED = {
    "update-axis": Kind(
        "A DYNAMIC_UPDATE_SLICE must write one position along axis 1 of 4 dimensions.",
        "Export caches as [batch, position, head, depth], or write them with a mask.",
        "LiteRT's source, the emulator",
    ),
    "unread-result": Kind(
        "Each result of a node on the NPU must be read. It becomes an output of the compiled "
        "graph otherwise, which takes another's buffer or gets none.",
        "Return it from the model, or do not compute it.",
        "LiteRT's source",
    ),
}
_DESCRIBABLE = {*DTYPES, "INT2"} - {"COMPLEX64", "COMPLEX128"}
SELECTS = {"SELECT": 1, "SELECT_V2": 1, "DYNAMIC_UPDATE_SLICE": 0}
"""The position of the value for a true condition. The other follows it."""


def _obstacle(
    rule: str, offense: str, subgraph: int, node: Node | None = None, tensor: Tensor | None = None
) -> Obstacle:
    requirement, remedy = (KINDS.get(rule) or MISCOMPUTED[rule])[:2]
    places = (None if place is None else place.index for place in (node, tensor))
    return Obstacle(rule, requirement, offense, remedy, subgraph, *places)


def find_obstacles(model: Model, selections: Sequence[Selection]) -> list[Obstacle]:
    found = list(_in_file(model))
    for selection in selections:
        found += _in_tensors(selection)
        found += _in_nodes(selection)
        found += _in_partitions(selection)
    return found


def find_miscomputed(selection: Selection) -> Iterator[Obstacle]:
    read = {*selection.outputs, *(t for node, _ in selection.nodes for t in node.inputs)}
    for node in (node for node, refusal in selection.nodes if not refusal):
        if updates_another_axis(node):
            offense = f"{node} puts {node.input(1).shape} into {node.output.shape}"
            yield _obstacle("update-axis", offense, selection.index, node)
        for tensor in node.outputs:
            if tensor not in read:
                offense = f"nothing reads {tensor} of {node}"
                yield _obstacle("unread-result", offense, selection.index, node, tensor)


def updates_another_axis(node: Node) -> bool:
    """The plugin writes one position of axis 1, whatever a DYNAMIC_UPDATE_SLICE is given."""
    if node.op != "DYNAMIC_UPDATE_SLICE":
        return False
    shape = node.output.shape
    return len(shape) != 4 or node.input(1).shape != (shape[0], 1, *shape[2:])


def broadcast_choices(node: Node) -> list[Tensor]:
    """Return the operands of a SELECT that the compiler cannot take as a partition's inputs."""
    if (first := SELECTS.get(node.op)) is None:
        return []
    x, y, result = node.input(first), node.input(first + 1), node.output
    spread = [t for t in (x, y) if 1 < math.prod(t.shape) < math.prod(result.shape)]
    is_lacking = result.type == "INT16" or (result.type == "INT8" and spread == [x])
    return [tensor for tensor in spread if is_lacking and not tensor.is_constant]


def slides_window(node: Node, source: Node) -> bool:
    """Tell whether a node is a slice, of what `source` gives, that the compiler fails on."""
    is_signed = node.output.type in ("INT8", "INT16")
    if (source.op, node.op) != ("CONCATENATION", "STRIDED_SLICE") or not is_signed:
        return False
    whole, masks = source.output.shape, (node.options["begin_mask"], node.options["end_mask"])
    if masks != (0b1101, 0b1111) or (len(whole), len(node.output.shape)) != (4, 4):
        return False
    rows = [part.shape[1:2] for part in source.present_inputs]
    return rows == [(whole[1] - 1,), (1,)] and 1 < node.output.shape[1] < whole[1]


def node_obstacles(node: Node, refusal: Refusal | None) -> Iterator[Obstacle]:
    """Yield those that a node brings wherever it stands."""
    alone = Selection(0, [(node, refusal)], [])
    yield from _in_tensors(alone)
    yield from _in_nodes(alone)


def _in_file(model: Model) -> Iterator[Obstacle]:
    callers: dict[int, Node] = {}
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            if tensor.is_variable:
                offense = f"{tensor} is a variable"
                yield _obstacle("variable-tensor", offense, graph.index, None, tensor)
        for node in graph.nodes:
            if node.intermediates:
                yield _obstacle("variable-tensor", f"{node} has intermediates", graph.index, node)
            body = node.called_subgraphs[0] if node.op == COMPOSITE else None
            if body is not None and (first := callers.setdefault(body, node)) is not node:
                offense = f"{node} has subgraph {body} for its body, as has {first}"
                yield _obstacle("shared-composite-body", offense, graph.index, node)
    for entry in model.signatures:
        graph = model.subgraphs[entry.subgraph]
        named, actual = ((len(side.inputs), len(side.outputs)) for side in (entry, graph))
        if named != actual:
            offense = f"{entry.key!r} has {named} inputs and outputs, and its subgraph {actual}"
            yield _obstacle("signature-mismatch", offense, graph.index)


def _in_tensors(selection: Selection) -> Iterator[Obstacle]:
    seen: set[Tensor] = set()
    for node, refusal in selection.nodes:
        for tensor in operands(node):
            if tensor not in seen and (found := _fault_of(tensor, node, is_taken=not refusal)):
                seen.add(tensor)
                rule, offense = found
                offense = f"{tensor} of {node} {offense}"
                yield _obstacle(rule, offense, selection.index, node, tensor)


def _fault_of(tensor: Tensor, node: Node, is_taken: bool) -> tuple[str, str] | None:
    if tensor.type not in _DESCRIBABLE:
        return "tensor-type", f"is {tensor.type.lower()}"
    if tensor.is_blockwise:
        return "blockwise-scales", "has a scale for each block"
    if not is_taken:
        return None
    if is_per_channel(tensor) and node.op == "DEQUANTIZE":
        return "per-channel-dequantize", "has a scale for each channel"
    if is_per_channel(tensor) and tensor.type == "INT2":
        return "int2-per-channel", "has a scale for each channel"
    is_parameter = tensor.is_constant and tensor.type != node.output.type
    if 0 in tensor.shape and not (is_parameter or node.op == "RESHAPE"):
        return "empty-tensor", f"is {tensor.shape}"
    return None


def _in_nodes(selection: Selection) -> Iterator[Obstacle]:
    """The validator passes these, and then the compiler has no kernel for them."""
    for node in (node for node, refusal in selection.nodes if not refusal):
        if node.op == "CUMSUM" and kind_of(node.output) in FLOATS:
            if options := [name for name in ("exclusive", "reverse") if node.options[name]]:
                yield _obstacle("float-cumsum", f"{node} sets {options[0]}", selection.index, node)
        elif node.op in ("MAXIMUM", "MINIMUM") and node.output.type in ("INT8", "UINT8"):
            constants = [tensor for tensor in node.present_inputs if tensor.is_constant]
            forms = {(tensor.shape, tensor.quantization) for tensor in operands(node)}
            if len(constants) == len(forms) == 1 and math.prod(node.output.shape) > 1:
                offense = f"{node} has {constants[0]}"
                yield _obstacle("constant-extreme", offense, selection.index, node, constants[0])
        elif node.op == "GATHER_ND":
            for tensor in [t for t in (node.input(1), node.output) if t.shape[4:]][:1]:
                offense = f"{tensor} of {node} has {len(tensor.shape)}"
                yield _obstacle("gather-nd-rank", offense, selection.index, node, tensor)


def _in_partitions(selection: Selection) -> Iterator[Obstacle]:
    for nodes in selection.partitions:
        made = {tensor: node for node in nodes for tensor in node.outputs}
        for node in (node for node in nodes if node.op in SELECTS or node.op == "STRIDED_SLICE"):
            if (source := made.get(node.input(0))) and slides_window(node, source):
                yield _obstacle("sliding-window", f"{node} slices {source}", selection.index, node)
            for tensor in (tensor for tensor in broadcast_choices(node) if tensor not in made):
                offense = f"{node} broadcasts {tensor}"
                yield _obstacle("broadcast-select", offense, selection.index, node, tensor)
        if all(t in made or t.is_constant for node in nodes for t in node.present_inputs):
            offense = f"the partition from {nodes[0]} to {nodes[-1]} reads only constants"
            yield _obstacle("constant-partition", offense, selection.index, nodes[0])
    every = [node for node, _ in selection.nodes]
    for first, tensor in clashing_names(every, selection.outputs, selection.partitions):
        offense = f"{first} and {tensor} have {'one name' if tensor.name else 'no names'}"
        yield _obstacle("tensor-names", offense, selection.index, None, tensor)


def clashing_names(
    every: Sequence[Node], outputs: Sequence[Tensor], partitions: Sequence[Sequence[Node]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the pairs at one partition's edge that the plugin cannot tell apart."""
    readers = Counter(tensor for node in every for tensor in node.present_inputs)
    readers.update(outputs)
    for nodes in partitions:
        made = {tensor: node for node in nodes for tensor in node.outputs}
        read = Counter(tensor for node in nodes for tensor in node.present_inputs)
        inputs = [tensor for tensor in read if tensor not in made and not tensor.is_constant]
        names: dict[str, Tensor] = {}
        for tensor in (*inputs, *(t for t in made if readers[t] > read[t] or not read[t])):
            first = names.setdefault(re.sub(r"\W+", "_", tensor.name, flags=re.ASCII), tensor)
            if first is not tensor:
                yield first, tensor
