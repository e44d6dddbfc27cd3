"""What a lowering builds `qhpi` ops with."""

from collections.abc import Collection, Sequence

import numpy as np

from qcompiler.qhpi import (
    Array,
    ElementType,
    Op,
    OpRef,
    OutputDef,
    QuantParameters,
    fill_rank,
    fp16,
)
from qcompiler.runtime.native.weights import converted
from qcompiler.tflite.constants import BITS, integer_source
from qcompiler.tflite.records import Tensor

CAST = "q::QNN_Cast"
"""Takes one input. Between QINT8 and QUINT8 it flips the top bit; between floats it rounds."""

_NO_KERNEL = "their op has no kernel for narrow weights"

ELEMENT_TYPES = {
    "BOOL": ElementType.QUINT8,
    "INT2": ElementType.QUINT8,
    "INT4": ElementType.QUINT8,
    "INT8": ElementType.QUINT8,
    "UINT8": ElementType.QUINT8,
    "INT16": ElementType.QINT16,
    "INT32": ElementType.INT32,
    "UINT32": ElementType.INT32,
    "INT64": ElementType.INT64,
    "FLOAT16": ElementType.FLOAT16,
    "FLOAT32": ElementType.FLOAT32,
}


def is_signed_byte(tensor: Tensor) -> bool:
    """Tell whether a tensor's stored values and zero point are raised by 128 in the graph."""
    return tensor.type in BITS


def edge_definition(tensor: Tensor) -> OutputDef:
    """Describe a tensor's own bytes, as they cross a partition's edge."""
    element = ElementType.QINT8 if is_signed_byte(tensor) else ELEMENT_TYPES[tensor.type]
    quant = QuantParameters()
    if element.is_quantized:
        quant = QuantParameters(tensor.zero_point, tensor.scale)
    return OutputDef(element, fill_rank(tensor.shape), quant)


class Builder:
    """Maps source tensors to values of the graph. Every shape is filled out to rank 4 or more."""

    def __init__(self, root: Op, float_type: ElementType) -> None:
        self.root = root
        """The handle that makes constants, concatenations and other ops."""
        self.float_type = float_type
        self.deviations: list[str] = []
        """Why the node being lowered may give other integers than LiteRT."""
        self.widenings: dict[Tensor, str] = {}
        """The narrow weights that the node being lowered stores wider, and why."""
        self.outputs: Collection[Tensor] = ()
        self.read_once: Collection[Tensor] = ()
        """Those of the partition's inputs that one node reads, once."""
        self._definitions: dict[Tensor, OutputDef] = {}
        self._values: dict[int, OpRef] = {}
        self._casts: dict[tuple[OpRef, OutputDef], OpRef] = {}

    def definition(self, tensor: Tensor) -> OutputDef:
        """Describe a tensor as ops compute on it: int8 as QUINT8, and floats as `float_type`."""
        if (definition := self._definitions.get(tensor)) is None:
            element, shape, quant = edge_definition(tensor)
            if element == ElementType.QINT8:
                element = ElementType.QUINT8
                quant = QuantParameters(quant.zero_offset + 128, quant.stepsize)
            element = self.float_type if element.is_float else element
            definition = self._definitions[tensor] = OutputDef(element, shape, quant)
        return definition

    def value(self, tensor: Tensor) -> OpRef:
        """Return a tensor as `definition` describes it."""
        definition = self.definition(tensor)
        if tensor.data is None:
            return self.cast(self._values[tensor.index], definition)
        self.widen(tensor, tensor, _NO_KERNEL)
        data = tensor.data.view(np.uint8) ^ np.uint8(128) if is_signed_byte(tensor) else tensor.data
        return self.constant(converted(data, definition.type.dtype), definition)

    def unrounded(self, tensor: Tensor) -> OpRef:
        """Like `value`, but a float keeps the type that it came in, which may be FLOAT32."""
        if not self.definition(tensor).type.is_float:
            return self.value(tensor)
        if tensor.data is None:
            return self._values[tensor.index]
        self.widen(tensor, tensor, _NO_KERNEL)
        return self.constant(tensor.data)

    def op(self, name: str, inputs: Sequence[OpRef], result: Tensor | OutputDef) -> OpRef:
        """Make an op with one result."""
        definition = self.definition(result) if isinstance(result, Tensor) else result
        return self.root.create(name, inputs, [definition]).reference()

    def constant(self, data: Array, definition: OutputDef | None = None) -> OpRef:
        """Make a constant of `data`, without a copy: do not change the array afterwards."""
        if (frozen := np.asarray(data)).flags.writeable:
            frozen = frozen.view()
            frozen.flags.writeable = False
        return self.root.create_constant(frozen, definition)

    def parameter(self, *values: int) -> OpRef:
        return self.root.create_parameter(*values)

    def cast(self, value: OpRef, definition: OutputDef) -> OpRef:
        """Return `value` in the type of `definition`, casting it once at most."""
        if value.type == definition.type:
            return value
        if (value, definition) not in self._casts:
            self._casts[value, definition] = self.op(CAST, [value], definition)
        return self._casts[value, definition]

    def inexact(self, reason: str) -> None:
        """Record that an option makes this node's integers differ from LiteRT's."""
        self.deviations.append(reason)

    def widen(self, weights: Tensor, like: Tensor, reason: str) -> None:
        """Record that weights are stored in the type that `like` has, if that is wider."""
        source = integer_source(weights) if len(weights.shape) > 1 else None
        is_float = self.definition(like).type.is_float
        if source and (is_float or BITS[source.type] < 8):
            wide = "floats" if is_float else "int8"
            text = f"{source.type.lower()} weights are stored as {wide}: {reason}"
            self.widenings.setdefault(weights, text)

    def bind(self, tensor: Tensor, value: OpRef) -> None:
        """Say which value a source tensor is."""
        self._values[tensor.index] = value

    def at_edge(self, tensor: Tensor) -> OpRef:
        """Return a tensor in its own bytes, to leave the partition."""
        definition = edge_definition(tensor)
        if tensor.data is not None:
            return self.constant(tensor.data.view(definition.type.dtype), definition)
        value = self.cast(self._values[tensor.index], definition)
        if definition.type != ElementType.FLOAT16:
            return value
        # The host would read the HTP's largest numbers as infinities and NaNs.
        ends = [self.constant(np.array(sign * fp16.IEEE_MAX, "f4")) for sign in (-1, 1)]
        return self.op("q::QNN_ReluMinMax", [value, *ends], definition)
