"""Traces a layer that is poor from clean inputs back to a tensor that fp16 cannot hold.

The clean run stores LiteRT's values as fp16. So a mask saturates there too, and is passed over
because the layer that reads it is none the worse.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.qhpi import Array, fp16
from qcompiler.runtime.manifest import Graph, NodeInfo
from qcompiler.verifying.findings import Layer, RangeLoss
from qcompiler.verifying.measure import peak, rounded_integers, underflows
from qcompiler.verifying.reference import Reference

_STEEP_AT_ZERO = (
    *("DIV", "LOG", "RSQRT", "SQRT", "POW", "SIGN", "L2_NORMALIZATION", "STABLEHLO_COMPOSITE"),
)
_INDEX_REACH = 6
"""How many nodes may lie between a rounded index and the layer that it spoils."""


class Tracer:
    def __init__(self, graph: Graph, layers: Sequence[Layer], reference: Reference) -> None:
        self._graph, self._reference = graph, reference
        self._layers: Mapping[int, Layer] = {layer.tensor: layer for layer in layers}
        self._makers = {index: node for node in graph.nodes for index in node.outputs}
        on_npu = [node for node in graph.nodes if node.partition is not None]
        self._on_npu = {index for node in on_npu for index in (*node.inputs, *node.outputs)}

    def losses(self, harmed: Layer) -> list[RangeLoss]:
        """Return the losses of the likeliest kind that lead to a layer."""
        return [*self._overflows(harmed)] or [*self._rounded(harmed)] or [*self._underflows(harmed)]

    def _overflows(self, harmed: Layer) -> Iterator[RangeLoss]:
        walk = _Walk(self, harmed)
        for index, values, nodes in walk:
            limit = fp16.INFINITY if index in self._reference.constants else fp16.MAX
            count = int(np.count_nonzero(np.abs(values) > np.float32(limit)))
            if index in self._layers:
                count = max(count, self._layers[index].overflows)
            if count:
                extreme = float(np.nanmax(np.abs(values)))
                layer = replace(self._layer(index, values, nodes), overflows=count)
                yield RangeLoss("overflow", layer, count, extreme, harmed)
                walk.follow(index, nodes)

    def _rounded(self, harmed: Layer) -> Iterator[RangeLoss]:
        walk = _Walk(self, harmed)
        for index, values, nodes in walk:
            if count := rounded_integers(values):
                layer = self._layer(index, values, nodes)
                loss = RangeLoss("rounded integers", layer, count, peak(values) or 0, harmed)
                yield loss
            if len(nodes) < _INDEX_REACH:
                walk.follow(index, nodes)

    def _underflows(self, harmed: Layer) -> Iterator[RangeLoss]:
        """Most tensors have a few tiny values, which matter only to a function that is steep."""
        walk = _Walk(self, harmed)
        for index, values, nodes in walk:
            count = underflows(values)
            is_steep = index != harmed.tensor and any(node.op in _STEEP_AT_ZERO for node in nodes)
            if count and (is_steep or (peak(values) or 0) < fp16.SMALLEST_NORMAL):
                smallest = float(np.abs(values[np.abs(values) > 0]).min())
                layer = self._layer(index, values, nodes)
                yield RangeLoss("underflow", layer, count, smallest, harmed)
                walk.follow(index, nodes)

    def _was_read(self, index: int) -> bool:
        return index in self._layers and self._layers[index].accumulated is not None

    def _layer(self, index: int, values: Array, nodes: tuple[NodeInfo, ...]) -> Layer:
        if index in self._layers:
            return self._layers[index]
        name, reader = self._graph.tensors[index].name, nodes[-1]
        described = reader.index, reader.op, index, name, str(values.dtype), values.shape
        return Layer(*described, False, "unchecked", None, reference_peak=peak(values))


class _Walk:
    """Visits the NPU's floats from a layer back, through those that are unseen or are followed."""

    def __init__(self, tracer: Tracer, harmed: Layer) -> None:
        self._tracer = tracer
        self._pending: list[tuple[int, tuple[NodeInfo, ...]]] = [
            (harmed.tensor, (tracer._makers[harmed.tensor],))
        ]
        self._seen = {harmed.tensor}
        self.follow(*self._pending[0])

    def follow(self, index: int, nodes: tuple[NodeInfo, ...]) -> None:
        makers = self._tracer._makers
        if index not in makers:
            return
        for source in makers[index].inputs:
            maker = makers.get(source)
            if source >= 0 and source not in self._seen:
                self._seen.add(source)
                self._pending.append((source, (*nodes, maker) if maker else nodes))

    def __iter__(self) -> Iterator[tuple[int, Array, tuple[NodeInfo, ...]]]:
        for index, nodes in self._pending:  # It grows.
            if not self._tracer._was_read(index) or index not in self._tracer._on_npu:
                self.follow(index, nodes)
            values = self._tracer._reference.values(index)
            if values is not None and values.dtype.kind == "f" and index in self._tracer._on_npu:
                yield index, values, nodes
