"""Asks LiteRT for the shapes of a model with ops that no lowering knows."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qcompiler.errors import OutputError
from qcompiler.passes.lowering.claims import lowering_for, needs_litert_shapes
from qcompiler.qhpi.package import Registry
from qcompiler.tflite.reader import ModelSource
from qcompiler.tflite.records import Node
from qcompiler.tflite.schema import COMPOSITE

TRUE_SHAPES = "tfl.true_shapes"
"""A module has this attribute while LiteRT has nothing to add to its shapes."""
_MOST_SENT_BYTES = 32 << 20


def needs_litert(nodes: list[Node], registry: Registry, is_resized: bool = False) -> bool:
    """`nodes` has those in the bodies of composites too."""
    is_known = all(lowering_for(node, registry) or node.op == COMPOSITE for node in nodes)
    # Some kernels abort on an infinite scale as they are prepared: let that be in the child.
    tensors = {tensor for node in nodes for tensor in (*node.present_inputs, *node.outputs)}
    if not is_known or not all(tensor.has_finite_scales for tensor in tensors):
        return True
    return any(needs_litert_shapes(node, registry, is_resized) for node in nodes)


@contextmanager
def for_litert(chunks: list[bytes | memoryview]) -> Iterator[ModelSource]:
    """A large model goes to LiteRT's process as a file, which it maps, and not as three copies."""
    if sum(map(len, chunks)) <= _MOST_SENT_BYTES:
        yield b"".join(chunks)
        return
    with tempfile.TemporaryDirectory(prefix="qcompiler-", ignore_cleanup_errors=True) as folder:
        try:
            with (path := Path(folder, "model.tflite")).open("wb") as file:
                file.writelines(chunks)
        except OSError as error:
            problem = f"cannot write a copy of the model to {folder}: {error.strerror}"
            raise OutputError(f"{problem}; set TMPDIR to a folder with room") from error
        yield path
