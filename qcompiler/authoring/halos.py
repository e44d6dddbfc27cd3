"""Tells a short halo from other mistakes in tiling.

It notes what each tile reads, and then asks the reference whether anything else matters to it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import numpy as np

from qcompiler.authoring.sample import Sample
from qcompiler.passes.qhpi.graph.nodes import SLICE, Node, Value, walk
from qcompiler.qhpi import Array, BuildTileOfOp, Op, OpRef, Shape, fill_rank

Span = tuple[Array, Array]
"""The first index in each dimension, and the one after the last."""


class Halos:
    def __init__(self, sample: Sample, tile_output: int) -> None:
        self._sample = sample
        self._tile_output = tile_output
        self._reads: dict[tuple[Shape, Shape], dict[int, Span]] = {}

    def watching(self, build_tile: BuildTileOfOp) -> BuildTileOfOp:
        def watched(op: Op, start: Shape, extent: Shape) -> Op | OpRef:
            built = build_tile(op, start, extent)
            if isinstance(built, Node | Value) and self._is_as_sampled(op):
                root = built if isinstance(built, Node) else built.op
                self._reads[start, extent] = _spans(cast(Node, op), root)
            return built

        return watched

    def shortfall(self) -> str | None:
        """Describe a tile whose results depend on something that it does not read."""
        given = [operand.real for operand in self._sample.inputs]
        for (start, extent), spans in sorted(self._reads.items()):
            box = tuple(slice(at, at + size) for at, size in zip(start, extent, strict=True))
            expected = self._result(given)[box]
            for position, dim, side, inputs in self._disturbed(given, spans):
                if not np.allclose(self._result(inputs)[box], expected, equal_nan=True):
                    low, high = (int(corner[dim]) for corner in spans[position])
                    return (
                        f"the tile at {start} reads input {position} from {low} to "
                        f"{high - 1} along dimension {dim}, but also needs what lies {side}"
                    )
        return None

    def _disturbed(
        self, given: list[Array], spans: dict[int, Span]
    ) -> Iterator[tuple[int, int, str, list[Array]]]:
        """Yield the inputs with extreme values on one side of what a tile reads."""
        for position, (low, high) in spans.items():
            if position >= len(given) or self._sample.inputs[position].is_constant:
                continue
            for dim in range(len(low)):
                sides = {"before": slice(low[dim]), "after": slice(high[dim], None)}
                for side, outside in sides.items():
                    for extreme in self._sample.case.between:
                        values = given[position].copy()
                        part = values.reshape(fill_rank(values.shape)).swapaxes(0, dim)[outside]
                        if part.size:
                            part[:] = extreme
                            inputs = [*given[:position], values, *given[position + 1 :]]
                            yield position, dim, side, inputs

    def _result(self, inputs: list[Array]) -> Array:
        result = self._sample.reference(inputs)[self._tile_output]
        return result.reshape(fill_rank(result.shape))

    def _is_as_sampled(self, op: Op) -> bool:
        """After a rewrite, the reference may no longer speak of this op's operands."""
        sample = self._sample
        own = [*op.outputs, *(value.definition for value in op.inputs)]
        sampled = [fill_rank(operand.real.shape) for operand in (*sample.outputs, *sample.inputs)]
        return [definition.shape for definition in own[: len(sampled)]] == sampled


def _spans(op: Node, root: Node) -> dict[int, Span]:
    corners: dict[int, list[Array]] = defaultdict(list)
    for node in walk([root], {operand.op for operand in op.operands}):
        for operand in set(node.operands).intersection(op.operands):
            is_part = node.kind == SLICE
            start = node.detail if is_part else (0,) * len(operand.shape)
            stop = np.add(start, (node.results[0] if is_part else operand).shape)
            corners[op.operands.index(operand)] += [np.array(start), stop]
    return {at: (np.min(found, 0), np.max(found, 0)) for at, found in sorted(corners.items())}
