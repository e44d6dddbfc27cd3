"""`import_model` and `export_tflite`: a `.tflite` file to the `tfl` dialect, and back."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import IO, overload

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.utils.frontend import Frontend

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import locate
from qcompiler.dialects.tfl.importer import module_of
from qcompiler.dialects.tfl.view import View, model_of
from qcompiler.dialects.verify import problem_in
from qcompiler.errors import ModelError
from qcompiler.files import AnyPath, file_name, save
from qcompiler.kinds import MODEL
from qcompiler.limits import MAX_COPIED_BYTES
from qcompiler.passes.dump import read_module
from qcompiler.tflite.checks import check_calls
from qcompiler.tflite.digest import structure_digest
from qcompiler.tflite.reader import ModelSource, map_model, read_model
from qcompiler.tflite.records import Model
from qcompiler.tflite.writer import model_chunks

_BY_POSITION = ("model_control_dependencies", "OfflineMemoryAllocation")
"""Metadata that speaks of nodes or tensors by their positions, and is wrong after an edit."""


def import_model(model: ModelSource) -> ModuleOp:
    """Return a model as a module of the `tfl` dialect. A `.mlir` file gives its module.

    A file of over 256 MB is mapped, so while its module is in use it may be replaced, as
    `export_tflite` does, but not written into.
    """
    if not isinstance(model, str | os.PathLike):
        return _module(read_model(model), "model")
    if os.fspath(model).endswith(".mlir"):
        module, place = read_module(model)
        check_module(module, place)
        return module
    data = map_model(model)
    records = read_model(bytes(data) if len(data) <= MAX_COPIED_BYTES else data, model)
    return _module(records, file_name(model))


@overload
def export_tflite(module: ModuleOp) -> bytes: ...
@overload
def export_tflite(module: ModuleOp, path: AnyPath) -> None: ...
def export_tflite(module: ModuleOp, path: AnyPath | None = None) -> bytes | None:
    """Return a module as a `.tflite` file, or write it to `path` without a copy in memory."""
    check_module(module)
    model = file_records(module)
    if path is None:
        return b"".join(model_chunks(model))
    save(path, MODEL, model_chunks(model))
    return None


def file_records(module: ModuleOp, views: Sequence[View] = ()) -> Model:
    """Return what is written for a sound module. Tensors in `views` get their final indices."""
    model = _without_blanks(model_of(module, views))
    check_calls(model)
    if module.attributes.get("tfl.structure") != _structure(model):
        model.metadata = [entry for entry in model.metadata if entry[0] not in _BY_POSITION]
    return model


def check_module(module: ModuleOp, place: Callable[[Operation], str] | None = None) -> None:
    """Refuse anything but a sound model in the `tfl` dialect."""
    if not isinstance(module, ModuleOp):
        raise ModelError(f"give a module, as import_model returns, not {type(module).__name__}")
    for op in module.ops:
        if not isinstance(op, tfl.SubgraphOp | tfl.SignatureOp):
            raise ModelError(
                f"{locate(op)} is no tfl.subgraph: only the IR before tfl-lower is a whole model"
            )
    if problem := problem_in(module, place) if place else problem_in(module):
        raise ModelError(f"the IR is invalid: {problem}")
    if not any(isinstance(op, tfl.SubgraphOp) for op in module.ops):
        raise ModelError("the module has no tfl.subgraph")


@dataclass(frozen=True)
class TfliteFrontend(Frontend):
    name = "tflite"

    def parse(self, ctx: Context, input: IO[bytes], input_name: str) -> ModuleOp:
        return import_model(input.read())


def _module(model: Model, name: str) -> ModuleOp:
    module = module_of(model, name)
    if structure := _structure(model):
        module.attributes["tfl.structure"] = structure
    return module


def _structure(model: Model) -> StringAttr | None:
    if not any(name in _BY_POSITION for name, _ in model.metadata):
        return None
    return StringAttr("".join(structure_digest(own)[:8] for own in model.subgraphs))


def _without_blanks(model: Model) -> Model:
    """Close the gaps that erased tensors have left."""
    numbers = []
    for subgraph in model.subgraphs:
        used = subgraph.used_tensors()
        subgraph.tensors = [t for t in subgraph.tensors if t in used or not t.is_blank]
        numbers.append({tensor.index: at for at, tensor in enumerate(subgraph.tensors)})
        for at, tensor in enumerate(subgraph.tensors):
            tensor.index = at
    for at, old in enumerate(model.signatures):
        sides = old.inputs, old.outputs
        inputs, outputs = ({k: numbers[old.subgraph][i] for k, i in s.items()} for s in sides)
        model.signatures[at] = replace(old, inputs=inputs, outputs=outputs)
    return model
