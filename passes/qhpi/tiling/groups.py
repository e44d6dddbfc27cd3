"""Cuts the sequence of ops into groups, whose stripes are then computed depth first.

Inside a group only a few stripes of each tensor are alive, but all of the group's weights are.
Dynamic programming finds the cuts with the least estimated DDR traffic.
"""

from itertools import accumulate, pairwise

from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import Node, Origins
from qcompiler.passes.qhpi.tiling.shapes import Tiling

_LONGEST_GROUP = 24
_PRICE_OF_ROOM = 0.01
"""What a byte of TCM is worth in bytes of traffic, as room for prefetches and overlap."""


def choose_groups(graph: Graph, tilings: dict[Node, Tiling], room: float) -> list[list[Node]]:
    """`room` is the share of TCM that a group may plan to fill."""
    ops, capacity = graph.ops, graph.settings.machine.tcm_bytes * room
    plans = [tilings[op] for op in ops]
    windows, last_uses = _windows(ops, plans)
    changes = [0] * (len(ops) + 1)
    for index, plan in enumerate(plans):
        changes[index + 1] += plan.whole.outputs
        changes[last_uses[index] + 1] -= plan.whole.outputs
    live = list(accumulate(changes))
    """Before each op, the bytes that earlier ops have made for later ones."""

    chained = [False, *(is_by_channels(list(pair), tilings) for pair in pairwise(ops))]
    passes_of = [plan.whole.outputs / max(plan.stripe.outputs, 1) for plan in plans]
    tile_bytes = [plan.tile.total for plan in plans]

    best, starts = [0.0], [0]
    for end in range(1, len(ops) + 1):
        options, weights, stripes, passes, tiles, by_channels = [], 0, 0.0, 1.0, 0, True
        for start in reversed(range(max(end - _LONGEST_GROUP, 0), end)):
            plan = plans[start]
            weights += plan.whole.constants
            stripes += windows[start] if last_uses[start] < end else plan.stripe.outputs
            passes = passes_of[start] if passes_of[start] > passes else passes
            tiles += tile_bytes[start]
            working = tiles if by_channels else weights + stripes
            by_channels = by_channels and chained[start]
            at_edges, traffic = live[start] if live[start] > live[end] else live[end], 0.0
            if at_edges + working > capacity:
                spilled = min(at_edges + working - capacity, at_edges)
                reloaded = max(working - capacity, 0) * passes
                traffic = spilled * (live[start] + live[end]) / max(at_edges, 1) + 2 * reloaded
            options.append((best[start] + traffic + _PRICE_OF_ROOM * (at_edges + working), start))
            if working > 2 * capacity:
                break
        cost, start = min(options)
        best.append(cost)
        starts.append(start)
    groups, end = [], len(ops)
    while end:
        groups.append(ops[starts[end] : end])
        end = starts[end]
    return groups[::-1]


def is_by_channels(group: list[Node], tilings: dict[Node, Tiling]) -> bool:
    """Tell whether a group can finish one slice of its first op's channels before the next."""
    return all(
        tilings[op].follows_channels and op.operands[0].op is producer
        for producer, op in pairwise(group)
    )


def _windows(ops: list[Node], plans: list[Tiling]) -> tuple[list[float], list[int]]:
    """Return how much of each op's result its readers need at once, and the last of them."""
    positions, origins = {op: index for index, op in enumerate(ops)}, Origins()
    shares, last_uses = [0.0] * len(ops), list(range(len(ops)))
    for index, (op, plan) in enumerate(zip(ops, plans, strict=True)):
        share = plan.stripe.inputs / plan.whole.inputs if plan.whole.inputs else 1.0
        for origin in {origin for operand in op.operands for origin in origins[operand]}:
            if (producer := positions.get(origin.op)) is not None:
                shares[producer], last_uses[producer] = max(shares[producer], share), index
    windows = [
        min(plan.whole.outputs, plan.stripe.outputs + share * plan.whole.outputs)
        for plan, share in zip(plans, shares, strict=True)
    ]
    return windows, last_uses
