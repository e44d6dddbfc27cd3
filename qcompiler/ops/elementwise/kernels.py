"""The kernels of an elementwise op, in each layout, and its tiles."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qcompiler.ops.common import PARAMETER, anywhere, in_tcm, lane_bytes
from qcompiler.ops.elementwise.binding import Evaluation
from qcompiler.ops.elementwise.operand import Operand
from qcompiler.ops.elementwise.walk import BLOCKS
from qcompiler.ops.pixels import LANES, pixel_runs
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    NativeCall,
    Op,
    OpInfo,
    Predicate,
    Resource,
    RewriteOpFunc,
    RuntimeHandle,
    Shape,
    Signature,
    Tensor,
    Work,
)

_FLAT, _SMALL = in_tcm(ElementType.ANY), anywhere(ElementType.ANY)
_POLYNOMIAL_STEPS = 10
"""A function of floats reduces its range and sums a polynomial. Integers look theirs up."""


class Effort(NamedTuple):
    """What each element goes through."""

    steps: int
    slow_functions: int = 0
    rescales: bool = False


class Elementwise(NamedTuple):
    """An op whose inputs are `arity` tensors, then `parameters`, then perhaps small tensors."""

    name: str
    inputs: str
    evaluate: Evaluation
    bind: Callable[[RuntimeHandle, Tensor, Sequence[Tensor]], NativeCall | None]
    work: Callable[[Sequence[Tensor]], Effort]
    arity: int
    parameters: int
    rewrite: RewriteOpFunc | None = None
    has_more: bool = False
    has_optional_clamp: bool = False
    reblocks: Sequence[tuple[Signature, Signature]] = ()
    """Further pairs of an operand and a result, in blocks of different sizes."""

    def info(self) -> OpInfo:
        return OpInfo(
            self.name,
            [*self._kernels()],
            inputs=self.inputs,
            early_rewrite=self.rewrite,
            build_tile=self._build_tile,
        )

    def _kernels(self) -> Iterator[Kernel]:
        parameters = [*[PARAMETER] * self.parameters, *[_SMALL] * self.has_more]
        flat = [_FLAT] * self.arity
        yield self._kernel([*flat, *parameters], _FLAT, _keeps_size, in_place=True)
        yield self._kernel([*flat, *parameters], _FLAT)
        if self.has_optional_clamp:
            yield self._kernel(flat, _FLAT)
        for layout, (size, *_) in BLOCKS.items():
            own, suits = in_tcm(ElementType.ANY, layout), _all_of_size(size, self.arity)
            yield self._kernel([*[own] * self.arity, *parameters], own, suits, in_place=True)
            if self.arity == 2:
                # An operand that broadcasts may stay flat, where blocks would be mostly padding.
                first, second = _flat_if_small(suits, 0), _flat_if_small(suits, 1)
                yield self._kernel([own, _SMALL, *parameters], own, second, in_place=True)
                yield self._kernel([_SMALL, own, *parameters], own, first)
        for operand, result in self.reblocks:
            yield self._kernel([operand, *parameters], result)

    def _kernel(
        self,
        inputs: Sequence[Signature],
        result: Signature,
        predicate: Predicate | None = None,
        in_place: bool = False,
    ) -> Kernel:
        return Kernel(
            self.compute,
            inputs,
            [result],
            Resource.HVX,
            name="elementwise" if in_place else "elementwise_apart",
            multithreaded=True,
            source_destructive=in_place,
            variable_inputs=self.has_more,
            cost=self._cost,
            predicate=predicate,
            precompute=self.precompute,
        )

    def compute(
        self, handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        if handle.slice_number == 0:
            operands = [Operand(tensor.read_bits(), tensor.quant) for tensor in inputs]
            outputs[0].write(self.evaluate(outputs[0].definition, operands))

    def precompute(
        self, handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> NativeCall | None:
        return None if handle.instruction_set == "numpy" else self.bind(handle, outputs[0], inputs)

    def _cost(self, handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
        result, work = handle.outputs[0], self.work(inputs)
        elements = math.prod(result.padded_shape)
        widest = max(result.type.size, inputs[0].type.size)
        if work.rescales:
            widest = max(widest, lane_bytes(result.type))
        gathered = sum(t.nbytes for t in inputs[: self.arity] if t.is_flat != result.is_flat)
        # Pixels too shallow to fill a block meet each per-channel operand one by one. Devices
        # take about four times as long over 16-bit ones as over 8-bit ones.
        depth = result.shape[-1]
        operands = (*inputs[: self.arity], *inputs[self.arity + self.parameters :])
        per_channel = sum(t.definition.size == t.shape[-1] == depth for t in operands)
        runs = per_channel * pixel_runs(result) * result.type.size / 4 if result.is_flat else 0
        steps, functions = work.steps, work.slow_functions
        if inputs[0].type.is_float:
            steps, functions = steps + functions * _POLYNOMIAL_STEPS, 0
        return Work.arithmetic(inputs[0].type, steps * elements * widest) + Work(
            hvx_shuffle_runs=runs,
            hvx_function_elements=functions * elements,
            hvx_copy_bytes=gathered,
        )

    def _build_tile(self, op: Op, start: Shape, extent: Shape) -> Op:
        inputs, shape = list(op.inputs), op.outputs[0].shape
        for position in (*range(self.arity), *range(self.arity + self.parameters, len(inputs))):
            value = inputs[position]
            if value.shape == shape:
                inputs[position] = value.slice(start, extent)
            else:
                corner = [
                    at if size > 1 else 0 for at, size in zip(start, value.shape, strict=True)
                ]
                inputs[position] = value.slice(tuple(corner), tuple(map(min, extent, value.shape)))
        return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _keeps_size(op: Op, inputs: Sequence[Tensor]) -> bool:
    return inputs[0].type.size == op.outputs[0].type.size


def _flat_if_small(suits: Predicate, position: int) -> Predicate:
    """A flat constant stays in DDR, so every tile would read a shared one from there again."""

    def accepts(op: Op, inputs: Sequence[Tensor]) -> bool:
        value = op.inputs[position]
        is_matrix = value.is_constant and min(value.shape[-2:]) >= LANES
        return suits(op, inputs) and not is_matrix

    return accepts


def _all_of_size(size: int, arity: int) -> Predicate:
    return lambda op, inputs: (
        op.outputs[0].type.size == size and all(t.type.size == size for t in inputs[:arity])
    )
