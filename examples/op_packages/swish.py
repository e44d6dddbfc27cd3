"""An elementwise op on croutons: x * sigmoid(x), in 8 bits."""

import numpy as np

from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    MemLoc,
    OpInfo,
    OpPackage,
    Resource,
    Signature,
    Storage,
    Work,
)

CROUTON = Signature(ElementType.QUINT8, Layout.CROUTON_8, Storage.INDIRECT, MemLoc.TCM_ONLY)


def reference(x):
    return x / (1 + np.exp(-x))


def prepare(handle, outputs, inputs):
    """Once for each tile: tabulate the 256 results, and find the blocks."""
    (x,), (y,) = inputs, outputs
    table = y.quant.quantize(reference(x.quant.dequantize(np.arange(256))), y.dtype)
    return table, list(zip(x.block_table, y.block_table, strict=True))


def swish(handle, prepared):
    """Once for each slice. Padding is looked up too, which does no harm."""
    table, blocks = prepared
    for index in handle.share(len(blocks)):
        source, target = blocks[index]
        target[:] = table[source]


def cost(handle, inputs):
    return Work(hvx_arithmetic_bytes=inputs[0].nbytes)


def build_tile(op, start, extent):
    part = op.inputs[0].slice(start, extent)
    return op.create(op.name, [part], [op.outputs[0].with_shape(extent)])


kernel = Kernel(
    None,
    [CROUTON],
    [CROUTON],
    Resource.HVX,
    multithreaded=True,
    source_destructive=True,
    cost=cost,
    precompute=prepare,
    function_with_precomputed_data=swish,
)

package = OpPackage(
    "swish",
    [
        OpInfo(
            "Swish",
            [kernel],
            shape_required=lambda op: (1, 8, 8, 32),
            build_tile=build_tile,
            infer_shapes=lambda node: [node.inputs[0].shape],
            reference=reference,
        )
    ],
    version="1",
)
