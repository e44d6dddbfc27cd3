"""The text of every stage holds all of it, and passes keep what a user put in."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.parser import Parser
from xdsl.passes import ModulePass
from xdsl.printer import Printer

import qcompiler as qc
from qcompiler.dialects.locations import fused, nodes_of, parts_of, value_name
from qcompiler.passes.dump import ir_context, print_module, read_module, write_module
from qcompiler.passes.pipeline import PASSES
from qcompiler.passes.settings import settings_of
from tests.support.reports import EXAMPLE
from tests.support.shared import MODEL_NAMES, input_shapes, model_path

STAGES = ["import", *(stage.name for stage in PASSES)]


@dataclass(frozen=True)
class Reparse(ModulePass):
    """Replaces the module's ops with those of its dump."""

    name = "reparse"
    folder: Path
    numbers: count

    def apply(self, ctx, op):
        write_module(op, path := self.folder / f"{next(self.numbers)}.mlir")
        parsed, _ = read_module(path)
        assert settings_of(parsed) == settings_of(op)
        assert print_module(parsed)[0] == path.read_text()
        for old in list(op.ops):
            old.detach()
        op.body.block.add_ops([parsed.body.block.detach_op(new) for new in list(parsed.ops)])


def assert_dumps_compile_to_the_same_blob(model, folder, **options):
    passes = dict.fromkeys(STAGES, (Reparse(folder, count()),))
    expected = qc.compile(model, runtime="qnn", **options).to_bytes()
    assert qc.compile(model, runtime="qnn", passes=passes, **options).to_bytes() == expected


def test_every_dump_compiles_to_the_same_blob(tmp_path):
    assert_dumps_compile_to_the_same_blob(EXAMPLE, tmp_path, vtcm_mb=0.03)


@pytest.mark.full
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_dump_of_a_shared_model_compiles_to_the_same_blob(name, tmp_path):
    options = {"input_shapes": input_shapes(name)}
    assert_dumps_compile_to_the_same_blob(model_path(name), tmp_path, **options)


@pytest.mark.parametrize("stage", ["qhpi-select-kernels", "htp-schedule"])
def test_the_generic_form_parses_back(stage, tmp_path):
    module = qc.compile(EXAMPLE, runtime="qnn").report.ir[stage].module
    with (tmp_path / "generic.mlir").open("w+") as file:
        Printer(stream=file, print_generic_format=True, print_debuginfo=True).print_op(module)
        file.seek(0)
        parsed = Parser(ir_context(), file.read()).parse_module()
    assert print_module(parsed)[0] == print_module(module)[0]


def test_locations_names_and_attributes_survive_every_pass():
    place = FileLineColLoc(StringAttr("mine.py"), IntAttr(7), IntAttr(1))

    class Mark(ModulePass):
        name = "mark"

        def apply(self, ctx, op):
            (graph,) = [own for own in op.ops if own.name == "qhpi.graph"]
            graph.attributes["my.graph"] = StringAttr("whole")
            for own in graph.walk():
                if own.name == "qhpi.op" and own.field("nodes") == (1,):
                    own.attributes["my.mark"] = StringAttr("second")
                    own.location = fused([own.location, place])
                    own.results[0].name_hint = "mine"

    module = (
        qc.compile(EXAMPLE, runtime="qnn", passes={"tfl-lower": [Mark()]})
        .report.ir["htp-validate"]
        .module
    )
    (program,) = [op for op in module.ops if op.name == "htp.program"]
    assert program.attributes == {"my.graph": StringAttr("whole")}
    launches = [op for op in program.walk() if op.name == "htp.launch"]
    marked = [op for op in launches if "my.mark" in op.attributes]
    assert marked == [op for op in launches if 1 in nodes_of(op.location)] != []
    assert all(place in parts_of(op.location) for op in marked)
    assert marked[-1].outs[0].name_hint == "mine"
    assert all(nodes_of(op.location) and op.outs[0].name_hint for op in launches)


def test_an_op_that_a_pass_adds_needs_no_location():
    class Again(ModulePass):
        name = "again"

        def apply(self, ctx, op):
            pool = next(o for o in op.walk() if o.name == "qhpi.op" and "Pool" in o.field("op"))
            pool.location = fused([])

    plain, edited = (
        qc.compile(EXAMPLE, runtime="qnn", passes=p) for p in ({}, {"tfl-lower": [Again()]})
    )
    assert edited.summary.cycles == plain.summary.cycles


def test_a_tensors_name_becomes_a_values():
    names = ["net/conv_3;net/bias", "7", "é", "x:0"]
    assert [*map(value_name, names)] == ["net_conv.3", "v7", None, "x.0"]
