"""A case with values: its inputs, what the reference makes of them, and a node that holds it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from qcompiler.authoring.findings import Fault, Inapplicable, Mistake
from qcompiler.passes.qhpi.graph.callbacks import problem_of
from qcompiler.qhpi import Array, Case, ElementType, OpInfo, OutputDef, QuantParameters
from qcompiler.qhpi.fp16 import convert
from qcompiler.tflite.records import Quantization, Tensor

QUANTIZATIONS = {
    ElementType.QUINT8: QuantParameters(120, 1 / 32),
    ElementType.QINT16: QuantParameters(0, 1 / 8192),
    ElementType.FLOAT16: QuantParameters(),
    ElementType.INT32: QuantParameters(),
    ElementType.INT64: QuantParameters(),
}
"""The types that a TFLite node can give an op. No zero offset is 128, so none may be assumed."""

_LEAST_RANGE = 0.25
"""A few results near zero must not set a tolerance that no kernel could meet."""


class Operand(NamedTuple):
    definition: OutputDef
    real: Array
    is_constant: bool = False

    def stored(self) -> Array:
        """Return the nearest values that the definition can hold."""
        element, _, quant = self.definition
        if element.is_quantized:
            return quant.quantize(self.real, element.dtype)
        return np.array(convert(self.real, element.dtype))

    def rounded(self) -> "Operand":
        return self._replace(real=real_values(self.definition, self.stored()))

    def in_file(self, is_signed: bool) -> Array:
        """Return the values as a model has them."""
        stored = self.stored()
        if self.definition.type == ElementType.QUINT8 and is_signed:
            return (stored ^ np.uint8(128)).view(np.int8)
        return stored.astype(np.float32) if self.definition.type.is_float else stored

    def from_file(self, data: Array, is_signed: bool) -> Array:
        """Return the real values of a model's bytes."""
        values = data.view(self.in_file(is_signed).dtype).reshape(self.real.shape)
        stored = values.view(np.uint8) ^ np.uint8(128) if values.dtype == np.int8 else values
        return real_values(self.definition, stored)

    def tensor(self, index: int, is_signed: bool) -> Tensor:
        values, (element, shape, quant) = self.in_file(is_signed), self.definition
        values.flags.writeable = False
        zero_point = quant.zero_offset - (128 if values.dtype == np.int8 else 0)
        found = Quantization((quant.stepsize,), (zero_point,)) if element.is_quantized else None
        data = values if self.is_constant else None
        return Tensor(index, f"t{index}", values.dtype.name.upper(), tuple(shape), found, data)


def real_values(definition: OutputDef, stored: Array) -> Array:
    element, _, quant = definition
    if element.is_quantized:
        return np.asarray((stored.astype(np.float64) - quant.zero_offset) * quant.stepsize)
    return convert(stored, np.float64) if element.is_float else stored


def cases_of(info: OpInfo, x: OutputDef) -> list[Case]:
    assert info.reference
    if (cases := info.cases) is None:
        arguments = inspect.signature(info.reference).parameters.values()
        needed = [a for a in arguments if a.default is a.empty and a.kind < a.VAR_POSITIONAL]
        return [Case([x] * max(len(needed), 1))]
    found: list[Case] = _called("cases", lambda: list(cases(x)))
    if not all(isinstance(case, Case) for case in found):
        raise Fault(Mistake.CALLBACK_FAILS, f"cases must give Case objects, not {found}")
    return found


class Sample:
    def __init__(self, info: OpInfo, case: Case) -> None:
        self.case = case
        self._reference = info.reference
        generator = np.random.default_rng(0)
        self.inputs = [self._input(position, generator) for position in range(len(case.inputs))]
        try:
            results = self.reference([operand.real for operand in self.inputs])
        except Fault as fault:
            advice = "If the op cannot take such inputs, leave them out in `cases`."
            raise Fault(fault.mistake, f"{fault}. {advice}") from fault.__cause__
        if not all(result.size for result in results):
            raise Inapplicable("the reference gives an empty result")
        self.outputs = [self._output(*numbered).rounded() for numbered in enumerate(results)]

    def __str__(self) -> str:
        inputs = ", ".join(
            f"{'constant ' * is_constant}{definition.type.name}{list(definition.shape)}"
            for definition, _, is_constant in self.inputs
        )
        return f"{inputs}\n    options {self.case.options!r}" if self.case.options else inputs

    @property
    def options(self) -> bytes:
        options = self.case.options
        return bytes(flexbuffers.Dumps(dict(options)) if isinstance(options, Mapping) else options)

    def reference(self, inputs: Sequence[Array]) -> list[Array]:
        function, options = self._reference, self.case.options
        assert function
        keywords = options if isinstance(options, Mapping) else {"options": options}
        copies = [values.copy() for values in inputs]
        results = _called("reference", lambda: function(*copies, **(keywords if options else {})))
        return list(map(np.asarray, results if isinstance(results, tuple | list) else [results]))

    def difference(
        self, actual: Sequence[Array], expected: Sequence[Array], is_strict: bool = False
    ) -> str | None:
        """Describe the first element out of tolerance. Strictly, integers have none by default."""
        for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            allowed = self._tolerance(self.outputs[position], is_strict) * (1 + 1e-6)
            is_close = np.isclose(got, wanted, 0, allowed, equal_nan=True)
            if wrong := np.argwhere(~is_close).tolist():
                at = tuple(wrong[0])
                return (
                    f"output {position} has {got[at]:.6g} at {at}, and not {wanted[at]:.6g} "
                    f"({len(wrong)} of {got.size} elements differ)"
                )
        return None

    def _tolerance(self, output: Operand, is_strict: bool) -> float:
        element, _, quant = output.definition
        if self.case.tolerance is not None:
            return self.case.tolerance
        if element.is_float:
            return max(*map(abs, _bounds(output.real)), _LEAST_RANGE) / 256
        return quant.stepsize if element.is_quantized and not is_strict else 0

    def _input(self, position: int, generator: np.random.Generator) -> Operand:
        given = self.case.inputs[position]
        if isinstance(given, OutputDef):
            values = generator.uniform(*self.case.between, given.shape)
            is_whole = not (given.type.is_quantized or given.type.is_float)
            real = np.rint(values) if is_whole else values
            return Operand(_in_range(given), real, position in self.case.constants).rounded()
        array = np.asarray(given)
        element = ElementType.FLOAT16 if array.dtype.kind == "f" else ElementType.INT32
        return Operand(OutputDef(element, array.shape), array, is_constant=True).rounded()

    def _output(self, position: int, real: Array) -> Operand:
        if position < len(self.case.outputs):
            return Operand(_in_range(self.case.outputs[position]).with_shape(real.shape), real)
        element = self.inputs[0].definition.type
        if real.dtype.kind in "iu":
            element = ElementType.INT64 if element == ElementType.INT64 else ElementType.INT32
        elif real.dtype.kind == "b":
            return Operand(OutputDef(ElementType.QUINT8, real.shape), real)
        elif not element.is_quantized:
            element = ElementType.FLOAT16
        return Operand(OutputDef(element, real.shape, _spanning(element, real)), real)


def _in_range(definition: OutputDef) -> OutputDef:
    if definition.type not in QUANTIZATIONS:
        names = ", ".join(element.name for element in QUANTIZATIONS)
        problem = f"a case has {definition.type.name}, and a node can only give an op {names}"
        raise Fault(Mistake.CALLBACK_FAILS, problem)
    return definition


def _bounds(real: Array) -> tuple[float, float]:
    finite = real[np.isfinite(real)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def _spanning(element: ElementType, real: Array) -> QuantParameters:
    low, high = _bounds(real)
    if element == ElementType.QUINT8:
        step = float(np.float32(max(high - low, _LEAST_RANGE) / 254))
        return QuantParameters(int(np.ceil(-low / step)), step)
    if element == ElementType.QINT16:
        return QuantParameters(0, float(np.float32(max(high, -low, _LEAST_RANGE) / 32767)))
    return QuantParameters()


def _called(name: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        raise Fault(Mistake.CALLBACK_FAILS, f"{name}: {problem_of(error)}") from error
