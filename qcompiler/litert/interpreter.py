"""Opening a model in LiteRT, in this process."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import OptionError
from qcompiler.files import user_path
from qcompiler.host import IS_WINDOWS
from qcompiler.tflite.reader import ModelSource, is_bundle, map_model, read_model

Kernels = Literal["auto", "reference", "optimized", "default"]
"""`default` is what LiteRT uses unless told otherwise: the optimized kernels and XNNPACK. `auto`
is the same, but for the reference's kernels on integer nodes, with their faults corrected."""

_RESOLVERS = {
    "auto": "BUILTIN",  # Unlike AUTO, it keeps XNNPACK when every tensor is preserved.
    "reference": "BUILTIN_REF",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "default": "AUTO",
}


def path_or_bytes(model: ModelSource) -> str | bytes:
    """Return a model in a form that LiteRT takes, and that another process can be sent."""
    if is_bundle(model):
        return bytes(map_model(model))
    return str(user_path(model).resolve()) if isinstance(model, str | os.PathLike) else bytes(model)


def open_interpreter(
    model: ModelSource,
    kernels: Kernels = "reference",
    delegates: Sequence[object] = (),
    *,
    preserve_tensors: bool = False,
    allocate: Callable[[Any], object] = lambda _: None,
) -> Any:
    """Return an `Interpreter`, also for the old files whose bias axis LiteRT itself refuses.

    `allocate` is given it, to allocate its tensors. If XNNPACK takes a node and then fails on it,
    `auto` does without XNNPACK.
    """
    from qcompiler.litert.kernels import KernelChoice

    if kernels not in _RESOLVERS:
        raise OptionError(f"kernels is {kernels!r}; choose from {', '.join(_RESOLVERS)}")
    if kernels == "auto" and not any(isinstance(each, KernelChoice) for each in delegates):
        delegates = [*delegates, KernelChoice()]
    interpreter = _opened(model, kernels, delegates, preserve_tensors)
    try:
        allocate(interpreter)
    except RuntimeError:
        if kernels != "auto":
            raise
        allocate(interpreter := _opened(model, "optimized", delegates, preserve_tensors))
    return interpreter


def _opened(
    model: ModelSource, kernels: Kernels, delegates: Sequence[object], preserve_tensors: bool
) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    def open_(source: str | bytes) -> Any:
        if IS_WINDOWS and isinstance(source, str):  # There LiteRT opens only ASCII paths.
            source = Path(source).read_bytes()
        return Interpreter(
            # As bytes, since a file's name need not be UTF-8.
            **{"model_path" if isinstance(source, str) else "model_content": os.fsencode(source)},
            experimental_delegates=list(delegates),
            experimental_op_resolver_type=OpResolverType[_RESOLVERS[kernels]],
            experimental_preserve_all_tensors=preserve_tensors,
        )

    try:
        return open_(path_or_bytes(model))
    except ValueError as error:
        if "quantized_dimension" not in str(error):
            raise
    from qcompiler.tflite.writer import write_model

    return open_(write_model(read_model(model)))


def read_tensor(wrapper: Any, index: int, subgraph: int) -> NDArray[Any]:
    """Copy a tensor out of the wrapper underneath an `Interpreter`."""
    shape = wrapper.TensorSize(index, subgraph)
    if 0 in shape:  # LiteRT refuses to copy a tensor with no memory.
        return np.empty(shape, wrapper.TensorType(index, subgraph))
    return np.asarray(wrapper.GetTensor(index, subgraph))
