"""A windowed op with halos: the mean of a square around each pixel, with zeros beyond the edges.

The custom op `BoxBlur` has the FlexBuffer options {"radius": n}. Its one parameter is
(radius, top, left), where (top, left) is the place in a tile's input of the tile's first result.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qcompiler.qhpi import (
    Case,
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
    decode_options,
)

CROUTON = Signature(ElementType.QUINT8, Layout.CROUTON_8, Storage.INDIRECT, MemLoc.TCM_ONLY)
# A halo begins inside a neighbour's block. With allow_padding it is read there, with no copy.
WITH_HALO = CROUTON._replace(allow_padding=True)
PARAMETER = Signature(ElementType.INT32)


def reference(x, radius):
    padded = np.pad(x, [(0, 0), (radius, radius), (radius, radius), (0, 0)])
    return sliding_window_view(padded, (2 * radius + 1,) * 2, (1, 2)).mean(axis=(4, 5))


def box_blur(handle, outputs, inputs):
    """Each slice takes some rows. Integer sums make the result the same however it is cut."""
    (x, parameter), (y,) = inputs, outputs
    radius, top, left = parameter.parameter
    rows, width, side = handle.share(y.shape[1]), y.shape[2], 2 * radius + 1
    centred = x.read().astype(np.int32) - x.quant.zero_offset
    padded = np.pad(centred, [(0, 0), (radius, radius), (radius, radius), (0, 0)])
    first = top + rows.start
    columns = sum(padded[:, first + k : first + k + len(rows)] for k in range(side))
    sums = sum(columns[:, :, left + k : left + k + width] for k in range(side))
    y.write_real(sums * x.quant.stepsize / side**2, start=(0, rows.start, 0, 0))


def cost(handle, inputs):
    """Two passes of 16-bit additions."""
    side = 2 * inputs[1].parameter[0] + 1
    return Work(hvx_arithmetic_bytes=2 * side * 2 * handle.outputs[0].nbytes)


def build_tile(op, start, extent):
    """Widen the tile by the radius, as far as the input goes."""
    x, parameter = op.inputs
    radius, top, left = parameter.parameter
    halo, first = np.array([0, radius, radius, 0]), np.add(start, [0, top, left, 0])
    low, high = np.maximum(first - halo, 0), np.minimum(first + extent + halo, x.shape)
    inputs = [x.slice(low, high - low), op.create_parameter(radius, *(first - low)[1:3])]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


kernel = Kernel(
    box_blur, [WITH_HALO, PARAMETER], [CROUTON], Resource.HVX, multithreaded=True, cost=cost
)

package = OpPackage(
    "blur",
    [
        OpInfo(
            "BoxBlur",
            [kernel],
            shape_required=lambda op: (1, 8, 8, 32),
            build_tile=build_tile,
            accepts=lambda node: len(node.inputs[0].shape) == 4,
            parameters=lambda node: [(decode_options(node.options)["radius"], 0, 0)],
            infer_shapes=lambda node: [node.inputs[0].shape],
            reference=reference,
            cases=lambda x: [Case([x], {"radius": radius}) for radius in (1, 3)],
        )
    ],
    version="1",
)
