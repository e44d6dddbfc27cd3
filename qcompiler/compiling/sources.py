"""The forms in which a model is given: a file, its bytes, a module, or a module's `.mlir` file."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

from qcompiler.files import file_name
from qcompiler.tflite.reader import ModelSource

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

AnyModel: TypeAlias = "ModelSource | ModuleOp"


def is_ir(model: object) -> bool:
    """Tell a module or its text from a `.tflite` file, without importing xDSL."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model).endswith(".mlir")
    return hasattr(model, "regions")


def named(model: Any) -> tuple[AnyModel, str]:
    """Return a model with its name. A module is checked and copied, as its owner may edit it."""
    is_path = isinstance(model, str | os.PathLike)
    if not is_ir(model):
        return model, file_name(model) if is_path else "model"
    from qcompiler.compiling.modules import check_module, import_model

    if not is_path:
        check_module(model)
    module = import_model(model) if is_path else model.clone()
    return module, str(getattr(module.attributes.get("tfl.name"), "data", "model"))


def as_file(model: Any) -> tuple[ModelSource, str]:
    """Return a model as LiteRT needs it, with its name."""
    source: Any
    source, name = named(model)
    if not is_ir(source):
        return source, name
    from qcompiler.compiling.modules import export_tflite

    return export_tflite(source), name
