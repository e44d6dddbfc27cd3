"""Pools and resizes: ops that make each pixel out of the stored values of some others."""

from qcompiler.passes.lowering.activation import FUSED_ACTIVATION, clamp
from qcompiler.passes.lowering.builder import Builder, is_signed_byte
from qcompiler.passes.lowering.framework import Lowering
from qcompiler.passes.lowering.operands import FILLED_INPUTS, any_computed, check, same_type, sizes
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, at, constant, types
from qcompiler.passes.lowering.window import WINDOW_SIZE, WindowGeometry, geometry, shape_of_rank
from qcompiler.qhpi import OpRef, Shape
from qcompiler.tflite.records import Node


def _geometry(node: Node) -> WindowGeometry:
    kernel = node.options["filter_height"], node.options["filter_width"]
    return geometry(node, shape_of_rank(node, node.input(0))[1:3], kernel)


def _with_pixels(node: Node, pixels: Shape) -> list[Shape]:
    batches, _, _, channels = shape_of_rank(node, node.input(0))
    return [(batches, *pixels, channels)]


def _pool(op: str, name: str, *allowed: str) -> Lowering:
    def lower(builder: Builder, node: Node) -> OpRef:
        source = node.input(0)
        window = builder.parameter(*_geometry(node).parameter)
        origin = builder.parameter(128 if is_signed_byte(source) else 0)
        inputs = [builder.value(source), clamp(builder, node), window, origin]
        return builder.op(name, inputs, node.output)

    rules = types(*allowed), same_type(at(0)), FUSED_ACTIVATION, WINDOW_SIZE
    return Lowering(op, lower, lambda node: _with_pixels(node, _geometry(node).result), rules)


def _resize(op: str, name: str) -> Lowering:
    def flags(node: Node) -> list[int]:
        return [int(node.options[flag]) for flag in ("align_corners", "half_pixel_centers")]

    def shapes(node: Node) -> list[Shape] | None:
        is_both = op == "RESIZE_BILINEAR" and all(flags(node))
        check(node, not is_both, "align_corners and half_pixel_centers exclude each other")
        return None if any_computed(node, [1]) else _with_pixels(node, sizes(node, 1, count=2))

    def lower(builder: Builder, node: Node) -> OpRef:
        source = node.input(0)
        parameter = builder.parameter(*flags(node), int(source.type in ("INT8", "INT16")))
        return builder.op(name, [builder.value(source), parameter], node.output)

    rules = constant("size", 1), types(*QUANTIZED, *FLOATS), same_type(at(0)), FILLED_INPUTS
    return Lowering(op, lower, shapes, rules)


LOWERINGS = [
    _pool("AVERAGE_POOL_2D", "q::QNN_PoolAvg2d", *QUANTIZED, *FLOATS),
    _pool("MAX_POOL_2D", "q::QNN_PoolMax2d", *QUANTIZED, *FLOATS),
    _pool("L2_POOL_2D", "q::QNN_L2Pool2d", *FLOATS),
    _resize("RESIZE_BILINEAR", "q::QNN_ResizeBilinear"),
    _resize("RESIZE_NEAREST_NEIGHBOR", "q::QNN_ResizeNearestNeighbor"),
]
