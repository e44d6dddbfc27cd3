"""Inputs for a model: random ones that it can digest, and shapes that the user chose."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import InputError, ModelError, OptionError
from qcompiler.tflite.checks import check_shape
from qcompiler.tflite.records import DTYPES, Shape, Subgraph, Tensor

InputShapes = Mapping[str, Sequence[int]] | Mapping[int, Sequence[int]]
"""New shapes for some inputs, by name or by position."""

# Wide integers are mostly token ids and positions, which must stay inside their tables.
_ID_LIMIT = 8


class _Spec(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def seeded_inputs(inputs: Subgraph | Iterable[Tensor | _Spec], seed: int = 0) -> list[NDArray[Any]]:
    """Return an array per input: floats in [-1, 1), small ids, and 8 or 16 bits in full."""
    generator = np.random.default_rng(seed)
    specs = inputs.inputs if isinstance(inputs, Subgraph) else inputs
    return [_random_array(generator, tuple(spec.shape), _dtype(spec)) for spec in specs]


def _dtype(spec: Tensor | _Spec) -> np.dtype[Any]:
    if not isinstance(spec, Tensor):
        return np.dtype(spec.dtype)
    if spec.type not in DTYPES:
        raise InputError(f"cannot make up values for {spec} of type {spec.type}; supply inputs")
    return DTYPES[spec.type]


def _random_array(
    generator: "np.random.Generator", shape: Shape, dtype: np.dtype[Any]
) -> NDArray[Any]:
    if dtype.kind in "fc":
        return generator.uniform(-1, 1, shape).astype(dtype)
    if dtype.kind == "b":
        return generator.integers(0, 2, shape).astype(dtype)
    if dtype.itemsize > 2:
        return generator.integers(0, _ID_LIMIT, shape).astype(dtype)
    bounds = np.iinfo(dtype)
    return generator.integers(bounds.min, bounds.max, shape, dtype, endpoint=True)


def shapes_by_tensor(
    subgraph: Subgraph, input_shapes: InputShapes | None, aliases: Mapping[str, int] | None = None
) -> dict[int, Shape]:
    """Return checked shapes by tensor index. `aliases` are a signature's names for the inputs."""
    known: dict[str | int, int] = {
        **{position: tensor.index for position, tensor in enumerate(subgraph.inputs)},
        **{tensor.name: tensor.index for tensor in subgraph.inputs},
    }
    known.update((aliases or {}).items())
    shapes = {}
    for key, shape in (input_shapes or {}).items():
        if key not in known:
            names = ", ".join(repr(name) for name in known if isinstance(name, str))
            raise OptionError(f"input_shapes names {key!r}, but the inputs are {names}")
        shapes[known[key]] = _checked_shape(key, shape, subgraph.tensors[known[key]])
    return shapes


def _checked_shape(key: str | int, sizes: Sequence[int], tensor: Tensor) -> Shape:
    if not np.iterable(sizes) or not all(isinstance(size, int | np.integer) for size in sizes):
        raise OptionError(f"input_shapes gives {sizes!r} for {key!r}; give a list of integers")
    shape = tuple(map(int, sizes))
    try:
        check_shape(shape, tensor.type)
    except ModelError as error:
        raise OptionError(f"input_shapes, for {key!r}: {error}") from None
    return shape
