"""The small graph of a case: builtin ops that a fusion is to replace, and that LiteRT can run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np

from qcompiler.authoring.operand import Operand, spanning
from qcompiler.errors import PackageError
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.qhpi import ElementType, OutputDef, QuantParameters
from qcompiler.tflite.options import ALL_OPTIONS, Enum, stored_as
from qcompiler.tflite.records import Node, Subgraph, Tensor

_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_FIXED_BYTES = {
    **dict.fromkeys(("LOGISTIC", "SOFTMAX"), QuantParameters(0, 1 / 256)),
    **dict.fromkeys(("TANH", "L2_NORMALIZATION"), QuantParameters(128, 1 / 128)),
    "LOG_SOFTMAX": QuantParameters(255, 1 / 16),
}
"""The quantizations that LiteRT demands of some results. In 16 bits their step is 2 ** -15."""


class GraphBuilder:
    """`g.MUL(x, 0.5)` adds a node, and returns its result, which has a `shape`.

    Keywords are its options, under the schema's names. The result has the type and the
    quantization of the first computed operand, unless the op or the OutputDef `like` has others.
    """

    def __init__(self, inputs: Sequence[Operand], is_signed: bool) -> None:
        self._is_signed = is_signed
        self._tensors: list[Tensor] = []
        self._definitions: dict[Tensor, OutputDef] = {}
        self._nodes: list[Node] = []
        self._inputs = list(map(self._add, inputs))

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if op not in builtin_lowerings():
            near = get_close_matches(op.upper(), builtin_lowerings(), 1)
            hint = f" (did you mean {near[0]}?)" if near else ""
            raise AttributeError(f"{op} is no TFLite op that runs on the NPU{hint}")
        return partial(self._apply, op)

    def build(self, function: Callable[..., Any]) -> tuple[Subgraph, list[OutputDef]]:
        """Return the graph that a case's function makes, and the definitions of its outputs."""
        made = function(self, *self._inputs)
        outputs = list(made) if isinstance(made, tuple | list) else [made]
        if not {*map(id, outputs)} <= {id(node.output) for node in self._nodes}:
            raise PackageError(f"it must return results of its nodes, not {made!r}")
        inputs = [tensor for tensor in self._inputs if tensor.data is None]
        graph = Subgraph(0, "", self._tensors, self._nodes, inputs, outputs)
        return graph, [self._definitions[tensor] for tensor in outputs]

    def _apply(
        self, op: str, *operands: Any, like: OutputDef | None = None, **given: Any
    ) -> Tensor:
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        computed = [own for own in tensors if own.data is None and own.type != "BOOL"] or tensors
        if not computed:
            raise PackageError(f"{op} needs a tensor of the graph among its operands")
        first = self._definitions[computed[0]]
        inputs = tuple(self._operand(operand, first.type) for operand in operands)
        if like is None and op in _FIXED_BYTES and first.type.is_quantized:
            fixed = _FIXED_BYTES[op] if first.type.size == 1 else QuantParameters(0, 2**-15)
            like = first._replace(quant=fixed)
        unsized = self._tensor(like or first, ())
        node = Node(len(self._nodes), op, inputs, (unsized,), _options(op, given))
        if not (shapes := builtin_lowerings()[op].shapes(node)):
            raise PackageError(f"the shape of the result of {op} depends on data")
        result = self._add(Operand((like or first).with_shape(shapes[0]), np.zeros(shapes[0])))
        if op in _COMPARISONS:
            result.type, result.quantization = "BOOL", None
        self._nodes.append(replace(node, outputs=(result,)))
        return result

    def _operand(self, given: Any, element: ElementType) -> Tensor | None:
        """Integers become an INT32 constant, and real numbers one of the node's own type."""
        if given is None or isinstance(given, Tensor):
            return given
        values = np.asarray(given)
        if values.dtype.kind != "f":
            element = ElementType.INT32
        elif element.is_float:
            element = ElementType.FLOAT32  # An epsilon is too small for fp16.
        quant = spanning(element, values) if element.is_quantized else QuantParameters()
        return self._add(Operand(OutputDef(element, values.shape, quant), values, True))

    def _tensor(self, definition: OutputDef, shape: tuple[int, ...]) -> Tensor:
        return Operand(definition.with_shape(shape), np.zeros(shape)).tensor(0, self._is_signed)

    def _add(self, operand: Operand) -> Tensor:
        self._tensors.append(tensor := operand.tensor(len(self._tensors), self._is_signed))
        self._definitions[tensor] = operand.definition
        return tensor


def _options(op: str, given: dict[str, Any]) -> dict[str, Any]:
    fields = ALL_OPTIONS[op].fields if op in ALL_OPTIONS else ()
    if unknown := given.keys() - {field.name for field in fields}:
        known = ", ".join(field.name for field in fields) or "none"
        raise PackageError(f"{op} has no option {min(unknown)}: it has {known}")
    defaults = {
        name: kind.in_file[default] if isinstance(kind, Enum) else default or stored_as(kind).type()
        for name, _, kind, default in fields
        if default is not None
    }
    return defaults | given
