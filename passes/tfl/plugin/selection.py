"""How LiteRT shares a file between the CPU and the plugin: node by node, in the file's order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.tfl.plugin.forms import op_of
from qcompiler.passes.tfl.plugin.rules import RULES
from qcompiler.passes.tfl.runtime_rule import first_broken
from qcompiler.runtime.manifest import Refusal
from qcompiler.tflite.records import Node, Subgraph, Tensor
from qcompiler.tflite.schema import COMPOSITE

NPU_CALL, CPU_CALL = "odml.npu_call", "odml.cpu_call"
_ASKED_FOR_CPU = Refusal(
    "cpu-call",
    "The model must not ask for the CPU.",
    f"it is {CPU_CALL}",
    "Export that part without the marker.",
)


@dataclass(frozen=True)
class Selection:
    """A subgraph as the plugin sees it. The parts of an opened composite share its index."""

    index: int
    nodes: list[tuple[Node, Refusal | None]]
    outputs: list[Tensor]

    @property
    def refusals(self) -> dict[int, Refusal]:
        """By node index. A composite has the refusal of its first part that has one."""
        return dict(sorted({n.index: found for n, found in self.nodes[::-1] if found}.items()))

    @property
    def partitions(self) -> list[list[Node]]:
        """LiteRT moves no node: each run of nodes that the plugin takes is a partition."""
        runs = groupby(self.nodes, lambda pair: pair[1] is None)
        return [[node for node, _ in run] for is_taken, run in runs if is_taken]


def select(
    subgraph: Subgraph,
    bodies: Mapping[int, Subgraph],
    support: Support,
    is_claimed: Callable[[Node], bool],
) -> Selection:
    """A composite that the plugin does not take whole is opened, once, and its parts are judged."""

    def judged(node: Node) -> Refusal | None:
        return None if is_claimed(node) or op_of(node) == NPU_CALL else judge(node, support)

    nodes: list[tuple[Node, Refusal | None]] = []
    for node in subgraph.nodes:
        found = _ASKED_FOR_CPU if op_of(node) == CPU_CALL else judged(node)
        body = bodies.get(node.called_subgraphs[0]) if node.op == COMPOSITE else None
        if found and found is not _ASKED_FOR_CPU and body and body.nodes:
            nodes += ((part, judged(part)) for part in _parts(node, body))
        else:
            nodes.append((node, found))
    return Selection(subgraph.index, nodes, subgraph.outputs)


def judge(node: Node, support: Support) -> Refusal | None:
    """Return the first of the plugin's rules that a node breaks."""
    if any(tensor.shape_signature for tensor in (*node.present_inputs, *node.outputs)):
        inputs = tuple(tensor and _as_seen(tensor) for tensor in node.inputs)
        node = replace(node, inputs=inputs, outputs=tuple(map(_as_seen, node.outputs)))
    return first_broken(RULES.of(op_of(node)), node, support)


def _as_seen(tensor: Tensor) -> Tensor:
    """The plugin takes each free dimension for 1, whatever size is stored."""
    signature = tensor.shape_signature
    return replace(tensor, shape=tuple(map(abs, signature))) if signature else tensor


def _parts(composite: Node, body: Subgraph) -> Iterator[Node]:
    outer = dict(zip(body.outputs, composite.outputs, strict=False))
    outer.update(zip(body.inputs, composite.present_inputs, strict=False))
    for part in body.nodes:
        inputs = tuple(tensor and outer.get(tensor, tensor) for tensor in part.inputs)
        outputs = tuple(outer.get(tensor, tensor) for tensor in part.outputs)
        yield replace(part, index=composite.index, inputs=inputs, outputs=outputs)
