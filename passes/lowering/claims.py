"""Finding a node's lowering, which for a node that an op package claims is that package's op."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from qcompiler.errors import PackageError
from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.passes.qhpi.graph.callbacks import placed_error, problem_of
from qcompiler.passes.qhpi.graph.nodes import Node as GraphNode
from qcompiler.qhpi import Array, ElementType, OpInfo, OpRef, Shape, SourceNode, SourceTensor
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.program import PACKAGE_STAGE
from qcompiler.tflite.records import DTYPES, Node, Tensor
from qcompiler.tflite.schema import COMPOSITE

Result = TypeVar("Result")

_NARROWED = {np.dtype("f8"): np.float32, np.dtype("?"): np.uint8}


def lowering_for(node: Node, registry: Registry) -> Lowering | None:
    """A builtin that its claimant declines is lowered as usual."""
    builtin = builtin_lowerings().get(node.op)
    # A custom op may bear a builtin's name, which is all in capitals, and mean something else.
    if node.is_custom and node.op.isupper():
        builtin = None
    if node.is_custom and not builtin:
        registry.discover(claim=node.op)
    if (name := registry.claims.get(_name_of(node))) is None:
        return builtin
    claim = _Claim(name, registry.ops[name], builtin)
    if builtin and claim.objection(node):
        return builtin
    rule = Rule(
        "claim",
        "The op package that claims the node must accept it.",
        "Change the node, or the package.",
        lambda node, _: claim.objection(node),
    )
    fold = builtin.fold if builtin else None  # Weights stay constants, whoever claims DEQUANTIZE.
    return Lowering(node.op, claim.lower, claim.shapes, [rule], fold=fold)


def why_declined(node: Node, registry: Registry) -> str | None:
    """Say why a package that claims a node's op does not take it."""
    name = registry.claims.get(_name_of(node))
    return _Claim(name, registry.ops[name], None).objection(node) if name else None


def is_taken(node: Node, registry: Registry) -> bool:
    """Tell whether a package claims a node and accepts it."""
    return _name_of(node) in registry.claims and not why_declined(node, registry)


def _name_of(node: Node) -> str:
    """A composite is claimed by its own name."""
    return str(node.options.get("name")) if _is_composite(node) else node.op


def _is_composite(node: Node) -> bool:
    return node.op == COMPOSITE and not node.is_custom


def is_claimed(node: Node, lowering: Lowering) -> bool:
    return lowering is not builtin_lowerings().get(node.op)


def needs_litert_shapes(node: Node, registry: Registry, is_resized: bool) -> bool:
    """Tell whether LiteRT must say what a node's results are, or that nobody knows."""
    name = registry.claims.get(_name_of(node))
    if name is None:
        lowering = builtin_lowerings().get(node.op)
        return lowering is not None and not (lowering.lower or lowering.fold)
    if registry.ops[name].infer_shapes:
        return False
    return is_resized if node.is_custom else node.op not in builtin_lowerings()


class _Claim:
    def __init__(self, name: str, info: OpInfo, builtin: Lowering | None) -> None:
        self._name = name
        self._info = info
        self._builtin = builtin

    def objection(self, node: Node) -> str | None:
        if any(tensor.type not in DTYPES for tensor in (*node.present_inputs, *node.outputs)):
            return "a tensor holds no numbers"
        if not self._info.per_channel_constants:
            for tensor in node.present_inputs:
                if tensor.quantization and tensor.quantization.per_channel:
                    lack = f"{self._name} does not set per_channel_constants"
                    return f"{tensor} has a scale for each channel, and {lack}"
        answer = self._call(node, "accepts", self._info.accepts) if self._info.accepts else True
        if isinstance(answer, str) and answer:
            return f"{self._name} does not accept it: {answer}"
        return None if answer else f"{self._name} does not accept it"

    def shapes(self, node: Node) -> Sequence[Shape] | None:
        is_accepted = not self.objection(node)
        if is_accepted and (infer := self._info.infer_shapes):
            return self._call(node, "infer_shapes", lambda seen: _shapes(infer(seen), seen))
        if self._builtin:
            return self._builtin.shapes(node)
        if not any(tensor.is_dynamic for tensor in node.outputs):
            return [tensor.shape for tensor in node.outputs]
        if not (is_accepted and node.is_custom):
            return None
        problem = "the op needs one, since the file does not give its results' shapes any more"
        raise placed_error(self._name, "infer_shapes", [node.index], problem)

    def lower(self, builder: Builder, node: Node) -> Sequence[OpRef]:
        inputs = [
            builder.unrounded(tensor)
            if self._is_wide(position, tensor)
            else _input(builder, tensor)
            for position, tensor in enumerate(node.present_inputs)
        ]
        if parameters := self._info.parameters:
            arrays = self._call(node, "parameters", lambda seen: _arrays(parameters(seen)))
            inputs += map(builder.root.create_constant, arrays)
        made = builder.root.create(self._name, inputs, list(map(builder.definition, node.outputs)))
        cast(GraphNode, builder.root).graph.note([node.index], PACKAGE_STAGE, self._name)
        return [made.reference(position) for position in range(len(node.outputs))]

    def _is_wide(self, position: int, tensor: Tensor) -> bool:
        """Tell whether a float32 constant is for kernels that all take it as it is."""
        asked = {own.element_type for k in self._info.kernels for own in k.inputs[position:][:1]}
        is_constant = tensor.type == "FLOAT32" and tensor.data is not None
        return is_constant and asked == {ElementType.FLOAT32} and not self._info.early_rewrite

    def _call(self, node: Node, stage: str, function: Callable[[SourceNode], Result]) -> Result:
        inputs, outputs = ([*map(_seen, side)] for side in (node.present_inputs, node.outputs))
        try:
            return function(SourceNode(_name_of(node), inputs, outputs, _options(node)))
        except Exception as error:
            raise placed_error(self._name, stage, [node.index], problem_of(error)) from error


def _input(builder: Builder, tensor: Tensor) -> OpRef:
    value = builder.value(tensor)
    if tensor.quantization and tensor.quantization.per_channel:
        # No one channel's scale may pass for the tensor's.
        quant = value.quant._replace(stepsize=1.0)
        offset = quant._replace(zero_offset=quant.zero_offset - tensor.zero_point)
        return builder.constant(value.data, value.definition._replace(quant=offset))
    return value


def _seen(tensor: Tensor) -> SourceTensor:
    found = tensor.quantization
    scales = np.array(found.scales if found else [1], np.float32)
    zero_points = np.array(found.zero_points if found else [0], np.int32)
    axis = found.axis if found else 0
    return SourceTensor(DTYPES[tensor.type], tensor.shape, scales, zero_points, axis, tensor.data)


def _options(node: Node) -> bytes:
    if _is_composite(node):
        return bytes(node.options.get("composite_attributes", b""))
    if node.is_custom or not node.options:
        return node.custom_options
    from flatbuffers import flexbuffers

    return bytes(flexbuffers.Dumps(dict(node.options)))


def _shapes(given: Sequence[Shape], node: SourceNode) -> list[Shape]:
    if len(given) != len(node.outputs) or any(np.ndim(shape) != 1 for shape in given):
        raise PackageError(f"it must return a list of {len(node.outputs)} shapes, not {given}")
    return [tuple(map(int, shape)) for shape in given]


def _arrays(parameters: object) -> list[Array]:
    if not isinstance(parameters, list | tuple):
        raise PackageError(f"it must return a list, with an entry for each, not {parameters!r}")
    return list(map(_array, parameters))


def _array(parameter: object) -> Array:
    """Python's integers become INT32, its floats FLOAT32, and its bytes QUINT8."""
    is_raw = isinstance(parameter, bytes)
    array = np.frombuffer(parameter, np.uint8) if is_raw else np.asarray(parameter)  # type: ignore[call-overload]
    if array.dtype.kind == "i" and not isinstance(parameter, np.ndarray | np.generic):
        array = np.array(parameter, np.int32)
    array = array.astype(_NARROWED.get(array.dtype, array.dtype))
    if not array.size or ElementType.of(array.dtype) == ElementType.INVALID:
        raise PackageError(f"{parameter!r} is no parameter: give some numbers, or some bytes")
    return np.asarray(array)
