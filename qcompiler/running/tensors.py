"""A model's inputs and outputs, and holding the user's arrays against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qcompiler.errors import InputError
from qcompiler.qhpi import Array
from qcompiler.runtime.manifest import TensorInfo
from qcompiler.tflite.records import DTYPES

Inputs = Sequence[ArrayLike] | Mapping[str, ArrayLike] | Array


class Quantization(NamedTuple):
    """real = (stored - zero_point) * scale."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(tensor: TensorInfo, name: str | None = None) -> TensorSpec:
    quantization = None
    if tensor.scale is not None:
        quantization = Quantization(tensor.scale, tensor.zero_point or 0)
    dtype = DTYPES.get(tensor.type, np.dtype(object))
    return TensorSpec(tensor.name if name is None else name, tensor.shape, dtype, quantization)


def arrange(
    given: Inputs,
    specs: Sequence[TensorSpec],
    aliases: Mapping[str, int],
    defaults: Mapping[int, Array] = MappingProxyType({}),
) -> list[Array]:
    """Return checked arrays in input order. `aliases` gives further names a position.

    A list has every input, or only those without `defaults`.
    """
    if type(given) is not list and isinstance(given, Mapping):
        given = _by_position(given, specs, aliases, defaults)
    elif isinstance(given, np.ndarray):
        given = [given]
    if not isinstance(given, list | tuple):
        raise InputError(f"inputs are a list of arrays or a dict, not {type(given).__name__}")
    if defaults and len(given) + len(defaults) == len(specs):
        rest = iter(given)
        given = [defaults[at] if at in defaults else next(rest) for at in range(len(specs))]
    if len(given) != len(specs):
        wanted = ", ".join(f"{spec.name!r} {spec}" for spec in specs)
        raise InputError(f"the model takes {len(specs)} inputs ({wanted}), not {len(given)}")
    return list(map(_checked, given, specs))


def _by_position(
    given: Mapping[str, ArrayLike],
    specs: Sequence[TensorSpec],
    aliases: Mapping[str, int],
    defaults: Mapping[int, Array],
) -> list[ArrayLike]:
    names = [spec.name for spec in specs]
    positions = {name: at for at, name in enumerate(names) if names.count(name) == 1} | {**aliases}
    if len(set(positions.values())) < len(specs):
        raise InputError("the model's inputs have no names of their own: give them as a list")
    found = {positions.get(name): value for name, value in given.items()}
    if len(found) != len(given) or {*found, *defaults} != set(range(len(specs))):
        raise InputError(f"the inputs are called {names}, not {list(given)}")
    return [found[at] if at in found else defaults[at] for at in range(len(specs))]


def _checked(value: ArrayLike, spec: TensorSpec) -> Array:
    if type(value) is np.ndarray and value.dtype == spec.dtype and value.shape == spec.shape:
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input {spec.name!r} is no array: {error}") from error
    is_text = spec.dtype.kind == "O"
    if array.dtype.newbyteorder("=") != spec.dtype and not is_text:
        hint = ""
        if spec.quantization and array.dtype.kind == "f":
            hint = ": quantize it with scale {} and zero point {}".format(*spec.quantization)
        raise InputError(f"input {spec.name!r} must be {spec.dtype}, not {array.dtype}{hint}")
    if array.shape != spec.shape:
        raise InputError(f"input {spec.name!r} must have the shape {spec.shape}, not {array.shape}")
    return array if is_text else array.astype(spec.dtype, copy=False)
