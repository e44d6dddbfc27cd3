"""Chooses each op's layouts for the whole graph at once, so that its tiles agree.

    %y = qhpi.op "q::QNN_Add"(%a, b %b) prefers "elementwise#2" : !qhpi.tensor<... as crouton_8>

The first kernel that matches decides the unit. Among that unit's matching kernels, the choice has
the fewest padded bytes and conversions: QHPI does not let cost functions choose. The search is
dynamic programming, which is exact on trees and shares a fork's cost among its branches.
"""

from collections import defaultdict
from dataclasses import dataclass

from msgspec import Struct

from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import Node, Origins, Value
from qcompiler.passes.qhpi.graph.passes import GraphPass
from qcompiler.passes.qhpi.kernels.matching import (
    Candidate,
    candidates,
    no_kernel_error,
    passes_predicate,
    takes_any_layout,
)
from qcompiler.qhpi import AnyLayout
from qcompiler.qhpi.layouts import flat_layout, stored_bytes


@dataclass(frozen=True)
class ChooseLayoutsPass(GraphPass):
    name = "qhpi-choose-layouts"

    def transform(self, graph: Graph) -> None:
        choose_layouts(graph)


class _Read(Struct, frozen=True):
    """A tensor, and the layout in which a consumer wants it."""

    value: Value
    layout: AnyLayout


def choose_layouts(graph: Graph) -> None:
    graph.link()
    options = _options(graph)
    origins, machine = Origins(), graph.settings.machine
    # A conversion is one more launch to wait for, in which time HVX could have moved this much.
    delay = machine.launch_cycles + machine.sync_cycles
    launch_bytes = delay * machine.hvx_copy_bytes * machine.hvx_threads

    def conversion(read: _Read, made: AnyLayout) -> float:
        if made == read.layout:
            return 0
        definition = read.value.definition
        sizes = stored_bytes(definition, made) + stored_bytes(definition, read.layout)
        return launch_bytes + sizes

    sources = {
        op: [
            (at, origin)
            for at, operand in enumerate(op.operands)
            if not operand.is_constant
            for origin in origins[operand]
        ]
        for op in options
    }

    def reads(op: Node, option: Candidate) -> list[_Read]:
        return [
            _Read(origin, option.input_layouts[at])
            for at, origin in sources[op]
            if not takes_any_layout(option.inputs[at])
        ]

    totals: dict[Node, list[float]] = {}
    """For each option of an op, what it costs together with all that comes before it."""
    supplies: dict[_Read, float] = {}

    def supply(read: _Read) -> float:
        if read not in supplies:
            value, producer = read.value, read.value.op
            if producer in options:
                share = 1 / max(producer.consumer_count, 1)
                supplies[read] = min(
                    total * share + conversion(read, option.output_layouts[value.output_number])
                    for total, option in zip(totals[producer], options[producer], strict=True)
                )
            else:
                supplies[read] = conversion(read, flat_layout(len(value.shape)))
        return supplies[read]

    for op, own in options.items():
        costs = [0.0]
        if len(own) > 1:
            sizes = zip(own, _padded_bytes(op, own), strict=True)
            costs = [size + sum(map(supply, reads(op, option))) for option, size in sizes]
        least = min(costs)
        totals[op] = [cost - least for cost in costs]

    demands: dict[Node, dict[_Read, None]] = defaultdict(dict)
    for output in graph.sink.operands:
        for origin in origins[output]:
            demands[origin.op][_Read(origin, flat_layout(len(origin.shape)))] = None
    for op, own in reversed(options.items()):
        costs, wanted = totals[op], demands[op]
        for at, option in enumerate(own if len(own) > 1 else ()):
            made = option.output_layouts
            costs[at] += sum([conversion(read, made[read.value.output_number]) for read in wanted])
        chosen = own[costs.index(min(costs))]
        op.prefers = chosen.position
        for read in reads(op, chosen):
            demands[read.value.op][read] = None


def _options(graph: Graph) -> dict[Node, list[Candidate]]:
    """Return each op's matching kernels, one for each set of layouts."""
    options, unmatched = {}, []
    for op in graph.ops:
        found: dict[tuple[AnyLayout, ...], Candidate] = {}
        unit = None
        for candidate in candidates(op):
            is_new = unit in (None, candidate.kernel.resources) and candidate.layouts not in found
            if is_new and passes_predicate(op, candidate):
                found[candidate.layouts], unit = candidate, candidate.kernel.resources
        if found:
            options[op] = list(found.values())
        elif not (op.info.build_tile or op.info.late_rewrite):
            unmatched.append(op)
    if unmatched:
        raise no_kernel_error(unmatched)
    return options


def _padded_bytes(op: Node, options: list[Candidate]) -> list[int]:
    counted = [
        (at, value.definition)
        for at, value in enumerate(op.operands + op.results)
        if not value.is_constant or value.definition.size > 1
    ]
    return [
        sum([stored_bytes(own, option.layouts[at]) for at, own in counted]) for option in options
    ]
