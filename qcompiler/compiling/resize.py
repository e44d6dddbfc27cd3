"""Gives a model's inputs the shapes that the user chose, before it is compiled."""

from xdsl.dialects.builtin import ModuleOp, UnitAttr

from qcompiler.dialects.tfl.view import entry_views, model_of
from qcompiler.litert.inputs import InputShapes, check_free_dimensions, shapes_by_subgraph
from qcompiler.passes.tfl.shapes import TRUE_SHAPES, for_litert, needs_litert
from qcompiler.qhpi.package import Registry
from qcompiler.tflite.reader import ModelSource
from qcompiler.tflite.records import Model
from qcompiler.tflite.schema import COMPOSITE


def resize_records(
    source: ModelSource, model: Model, input_shapes: InputShapes | None, registry: Registry
) -> None:
    """`model` has the records of `source`. LiteRT works out the shapes that no lowering can."""
    shapes = shapes_by_subgraph(model, input_shapes)
    check_free_dimensions(model, shapes)
    if not input_shapes:
        return
    from qcompiler.litert.fixed_sizes import check_resize
    from qcompiler.litert.shapes import refresh_shapes

    for index in filter(shapes.get, shapes):
        check_resize(source, model, index, shapes[index])
    for index in (reached := list(shapes)):  # The bodies of composites are inlined.
        composites = (node for node in model.subgraphs[index].nodes if node.op == COMPOSITE)
        reached += {body for node in composites for body in node.called_subgraphs} - {*reached}
    nodes = [node for index in reached for node in model.subgraphs[index].nodes]
    if needs_litert(nodes, registry, is_resized=True):
        refresh_shapes(source, model, input_shapes)
    for index, resized in shapes.items():
        for at, shape in resized.items():
            tensor = model.subgraphs[index].tensors[at]
            tensor.shape = shape
            if len(shape) != len(tensor.shape_signature or ()):
                tensor.shape_signature = None


def resize_module(module: ModuleOp, input_shapes: InputShapes | None, registry: Registry) -> None:
    from qcompiler.tflite.writer import model_chunks

    views = entry_views(module, folded=False)
    model = model_of(module, views)
    with for_litert(list(model_chunks(model)) if input_shapes else []) as source:
        resize_records(source, model, input_shapes, registry)
    if input_shapes:
        for view in views:
            view.write_types()
        module.attributes[TRUE_SHAPES] = UnitAttr()
