"""A case with values: its inputs, what the reference makes of them, and a node that holds it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from qcompiler.authoring.findings import Fault, Inapplicable, Mistake
from qcompiler.authoring.graphs import GraphBuilder
from qcompiler.authoring.operand import LEAST_RANGE, Operand, bounds, spanning
from qcompiler.litert.oracle import run_oracle
from qcompiler.passes.qhpi.conversions import SOURCE_TYPES
from qcompiler.passes.qhpi.graph.callbacks import problem_of
from qcompiler.qhpi import Array, Case, ElementType, OpInfo, OutputDef, QuantParameters
from qcompiler.tflite.records import Model, Subgraph
from qcompiler.tflite.writer import write_model

QUANTIZATIONS = {
    ElementType.QUINT8: QuantParameters(120, 1 / 32),
    ElementType.QINT16: QuantParameters(0, 1 / 8192),
    ElementType.FLOAT16: QuantParameters(),
    ElementType.INT32: QuantParameters(),
    ElementType.INT64: QuantParameters(),
}
"""The types that a TFLite node can give an op. No zero offset is 128, so none may be assumed."""


def cases_of(info: OpInfo, x: OutputDef) -> list[Case]:
    if (cases := info.cases) is None:
        assert info.reference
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
        self._results = self.graph(is_signed=True)[1] if case.graph else case.outputs
        try:
            results = self.reference([operand.real for operand in self.inputs])
        except Fault as fault:
            advice = "If the op cannot take such inputs, leave them out in `cases`."
            raise Fault(fault.mistake, f"{str(fault).rstrip('.')}. {advice}") from fault.__cause__
        if not all(result.size for result in results):
            raise Inapplicable("the reference gives an empty result")
        self.outputs = [self._output(*numbered).rounded() for numbered in enumerate(results)]

    def __str__(self) -> str:
        inputs = ", ".join(
            f"{'constant ' * is_constant}{definition.type.name}{list(definition.shape)}"
            for definition, _, is_constant in self.inputs
        )
        if self.case.graph:
            return f"{inputs}\n    graph {getattr(self.case.graph, '__name__', self.case.graph)}"
        return f"{inputs}\n    options {self.case.options!r}" if self.case.options else inputs

    @property
    def options(self) -> bytes:
        options = self.case.options
        return bytes(flexbuffers.Dumps(dict(options)) if isinstance(options, Mapping) else options)

    def reference(self, inputs: Sequence[Array]) -> list[Array]:
        if self.case.graph:
            return list(_called("graph", lambda: self._unfused(inputs)))
        function, options = self._reference, self.case.options
        if function is None:
            raise Fault(Mistake.UNCHECKED, "a case has no graph, and the op has no reference")
        keywords = options if isinstance(options, Mapping) else {"options": options}
        copies = [values.copy() for values in inputs]
        results = _called("reference", lambda: function(*copies, **(keywords if options else {})))
        return list(map(np.asarray, results if isinstance(results, tuple | list) else [results]))

    def graph(self, is_signed: bool) -> tuple[Subgraph, Sequence[OutputDef]]:
        function, builder = self.case.graph, GraphBuilder(self.inputs, is_signed)
        assert function
        built: tuple[Subgraph, list[OutputDef]] = _called("graph", lambda: builder.build(function))
        return built

    def _unfused(self, inputs: Sequence[Array]) -> list[Array]:
        """Return what LiteRT makes of the case's graph."""
        pairs = zip(self.inputs, inputs, strict=True)
        given = [
            own._replace(real=real).in_file(True) for own, real in pairs if not own.is_constant
        ]
        outputs = run_oracle(write_model(Model([self.graph(is_signed=True)[0]])), given).outputs
        return [
            Operand(definition, np.zeros(data.shape)).from_file(data, True)
            for definition, data in zip(self._results, outputs, strict=True)
        ]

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
            return max(*map(abs, bounds(output.real)), LEAST_RANGE) / 256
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
        if position < len(self._results):
            return Operand(_in_range(self._results[position]).with_shape(real.shape), real)
        element = self.inputs[0].definition.type
        if real.dtype.kind in "iu":
            element = ElementType.INT64 if element == ElementType.INT64 else ElementType.INT32
        elif real.dtype.kind == "b":
            return Operand(OutputDef(ElementType.QUINT8, real.shape), real)
        elif not element.is_quantized:
            element = ElementType.FLOAT16
        return Operand(OutputDef(element, real.shape, spanning(element, real)), real)


def _in_range(definition: OutputDef) -> OutputDef:
    if element := SOURCE_TYPES.get(definition.type):
        problem = f"give {element.name}, which is cast for a kernel of {definition.type.name}"
        raise Fault(Mistake.CALLBACK_FAILS, f"a case has {definition.type.name}: {problem}")
    if definition.type not in QUANTIZATIONS:
        names = ", ".join(element.name for element in QUANTIZATIONS)
        problem = f"a case has {definition.type.name}, and a node can only give an op {names}"
        raise Fault(Mistake.CALLBACK_FAILS, problem)
    return definition


def _called(name: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        raise Fault(Mistake.CALLBACK_FAILS, f"{name}: {problem_of(error)}") from error
