"""A self-sliced reduction on the sync block: each channel's root mean square over a picture.

Each slice sums the squares of its own rows into the sync block, raises its flag there, and waits
for the others. Then each finishes its share of the channels.
"""

import time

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

FLAT = Signature(ElementType.QUINT8, Layout.FLAT_4, Storage.DIRECT, MemLoc.DDR_OR_TCM)
MOST_SLICES, MOST_CHANNELS = 16, 32
SHARED = np.dtype([("is_done", np.int64), ("sums", np.int64, MOST_CHANNELS)])


def reference(x):
    return np.sqrt(np.mean(x**2, axis=(1, 2), keepdims=True))


def root_mean_square(handle, outputs, inputs):
    (x,), (y,) = inputs, outputs
    _, height, width, channels = x.shape
    shared = handle.sync_block.view(SHARED)[: handle.num_slices]
    rows = handle.share(height)
    centred = x.raw_data[0, rows.start : rows.stop].astype(np.int64) - x.quant.zero_offset
    shared["sums"][handle.slice_number, :channels] = np.sum(centred**2, axis=(0, 1))
    shared["is_done"][handle.slice_number] = 1
    while not shared["is_done"].all():
        time.sleep(0)  # Lets the other slices have the interpreter.
    own = handle.share(channels)
    means = shared["sums"][:, own.start : own.stop].sum(axis=0) / (height * width)
    y.write_real(np.sqrt(means).reshape(1, 1, 1, -1) * x.quant.stepsize, (0, 0, 0, own.start))


def cost(handle, inputs):
    roots = handle.outputs[0].definition.size
    return Work(hvx_macs=inputs[0].definition.size, hvx_function_elements=roots)


def split(op):
    """The sync block has room for the sums of one picture and a few channels at a time."""
    (x,), (y,) = op.inputs, op.outputs
    batch, height, width, channels = x.shape
    if batch == 1 and channels <= MOST_CHANNELS:
        return op

    def part(picture, first):
        count = min(MOST_CHANNELS, channels - first)
        source = x.slice((picture, 0, 0, first), (1, height, width, count))
        return op.create(op.name, [source], [y.with_shape((1, 1, 1, count))]).reference()

    firsts = range(0, channels, MOST_CHANNELS)
    return op.concat(0, [op.concat(3, [part(b, c) for c in firsts]) for b in range(batch)])


def infer_shapes(node):
    batch, _, _, channels = node.inputs[0].shape
    return [(batch, 1, 1, channels)]


kernel = Kernel(
    root_mean_square,
    [FLAT],
    [FLAT],
    Resource.HVX,
    multithreaded=True,
    sync_block_size=MOST_SLICES * SHARED.itemsize,
    predicate=lambda op, inputs: op.machine.hvx_threads <= MOST_SLICES,
    cost=cost,
)

package = OpPackage(
    "stats",
    [
        OpInfo(
            "RootMeanSquare",
            [kernel],
            early_rewrite=split,
            accepts=lambda node: len(node.inputs[0].shape) == 4,
            infer_shapes=infer_shapes,
            reference=reference,
        )
    ],
    version="1",
)
