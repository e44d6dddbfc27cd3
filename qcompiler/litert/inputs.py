"""Inputs for a model: random ones that it can digest, and shapes that the user chose."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import InputError, ModelError, OptionError
from qcompiler.tflite.checks import check_shape
from qcompiler.tflite.records import DTYPES, Model, Shape, Subgraph, Tensor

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


def shapes_by_subgraph(
    model: Model, input_shapes: InputShapes | None
) -> dict[int, dict[int, Shape]]:
    """Return checked shapes for the main subgraph and each signature's, by tensor index.

    A key is an input of the main subgraph, or SIGNATURE/NAME.
    """
    of_signatures = {
        f"{entry.key}/{name}": (entry.subgraph, tensor)
        for entry in model.signatures
        for name, tensor in entry.inputs.items()
    }
    given: dict[Any, Sequence[int]] = dict((input_shapes or {}).items())
    own = {key: shape for key, shape in given.items() if key not in of_signatures}
    aliases = next((entry.inputs for entry in model.signatures if entry.subgraph == 0), None)
    shapes = {0: shapes_by_tensor(model.subgraphs[0], own, aliases)}
    shapes |= {entry.subgraph: {} for entry in model.signatures if entry.subgraph}
    for key in given.keys() - own.keys():
        index, at = of_signatures[key]
        shapes[index][at] = _checked_shape(key, given[key], model.subgraphs[index].tensors[at])
    return dict(sorted(shapes.items()))


def check_free_dimensions(model: Model, shapes: Mapping[int, Collection[int]]) -> None:
    """Ask for each size that the file leaves open. Only a batch is worth timing at 1."""
    for index, given in shapes.items():
        inputs = model.subgraphs[index].inputs
        has_batch = any(len(t.shape) > 1 and (t.shape_signature or t.shape)[0] < 0 for t in inputs)
        for tensor in inputs:
            sizes = [*zip(tensor.shape_signature or (), tensor.shape, strict=False)]
            is_batched = len(sizes) > 1 or has_batch or tensor.type not in DTYPES
            is_open = any(declared == -1 and size <= 1 for declared, size in sizes[is_batched:])
            if is_open and tensor.index not in given:
                raise _missing_shape(model, index, tensor)


def _missing_shape(model: Model, index: int, tensor: Tensor) -> OptionError:
    names = (
        f"{entry.key}/{name}" if index else name
        for entry in model.signatures
        for name, at in entry.inputs.items()
        if (entry.subgraph, at) == (index, tensor.index)
    )
    key = next(names, tensor.name or model.subgraphs[index].inputs.index(tensor))
    sizes = ["?" if size == -1 else str(size) for size in tensor.shape_signature or ()]
    return OptionError(
        f"input {key!r} has the free dimensions {'x'.join(sizes)}: give the sizes to compile for, "
        f"with input_shapes={{{key!r}: [{', '.join(sizes)}]}} or "
        f"--input-shape {shlex.quote(str(key))}={'x'.join(sizes)}"
    )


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
        if key not in known and str(key).isdecimal():  # A flag gives a position as text.
            key = int(key)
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
