"""Digests of a subgraph, for cache keys. There are two, so that a miss can say what differed.

They cover what a live interpreter tells too. A file has more, such as the scales of blocks.
"""

import numpy as np
import xxhash

from qcompiler.tflite.constants import stored_bytes
from qcompiler.tflite.records import Subgraph, Tensor


def structure_digest(subgraph: Subgraph) -> str:
    """Digest the nodes, their options and wiring, and each tensor apart from its values."""
    digest = xxhash.xxh3_128()
    for node in subgraph.nodes:
        wiring = [tensor and tensor.index for tensor in node.inputs], _indices(node.outputs)
        options = sorted(node.options.items()), node.custom_options
        digest.update(repr((node.index, node.op, node.is_custom, wiring, options)).encode())
    digest.update(repr((_indices(subgraph.inputs), _indices(subgraph.outputs))).encode())
    for tensor in _used_tensors(subgraph):
        roles = not tensor.is_constant, tensor.is_variable, tensor.is_dynamic
        digest.update(repr((tensor.index, tensor.name, tensor.type, tensor.shape, roles)).encode())
        if quantization := tensor.quantization:
            digest.update(repr((quantization.axis, len(quantization.scales))).encode())
            digest.update(np.array(quantization.scales + quantization.zero_points, float).data)
    return digest.hexdigest()


def constants_digest(subgraph: Subgraph) -> str:
    """Digest the values of the constants in use. Narrow ones stay packed."""
    digest = xxhash.xxh3_128()
    for tensor in _used_tensors(subgraph):
        if tensor.is_constant:
            is_sparse = tensor.packed and tensor.packed.sparsity and tensor.data is not None
            stored = tensor.values.ravel().view(np.uint8) if is_sparse else stored_bytes(tensor)
            digest.update(repr((tensor.index, stored.size)).encode())
            digest.update(stored.data)
    return digest.hexdigest()


def _indices(tensors: list[Tensor] | tuple[Tensor, ...]) -> list[int]:
    return [tensor.index for tensor in tensors]


def _used_tensors(subgraph: Subgraph) -> list[Tensor]:
    return sorted(subgraph.used_tensors(), key=lambda tensor: tensor.index)
