"""`compile`, `load` and `run`, as a user calls them."""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from flatbuffers import flexbuffers
from xdsl.passes import ModulePass

import qcompiler as qc
from qcompiler.cli.opt import main as opt
from qcompiler.dialects import qhpi
from tests.passes import toy
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"
RING = np.load(ROOT / "examples" / "inputs" / "ring.npy")


@pytest.fixture(scope="module")
def context():
    return qc.compile(EXAMPLE)


def chain(*ops, shape=(1, 8, 8, 4)):
    model = ModelBuilder()
    value = model.input(shape, "uint8", scale=0.1, zero_point=100, name="x")
    for op in ops:
        result = model.tensor(shape, "uint8", scale=0.1, zero_point=100)
        value = (model.op if op.isupper() else model.custom)(op, [value], result)
    return model.build([value])


@pytest.mark.parametrize("vtcm_mb", [None, 0.1, 0.04])
def test_the_example_equals_litert(vtcm_mb):
    assert_matches_litert(EXAMPLE, [RING], vtcm_mb=vtcm_mb)


def test_a_saved_blob_describes_itself(context, tmp_path):
    context.save(tmp_path / "shapes.qctx")
    loaded = qc.load(tmp_path / "shapes.qctx")
    assert loaded.inputs == [qc.TensorSpec("picture", (1, 32, 32, 3), np.int8, (0.0078125, 0))]
    assert loaded.outputs[0].quantization.zero_point == -128
    assert loaded.summary == context.summary
    assert loaded.run({"picture": RING})[0].argmax() == 4


def test_results_are_the_callers_own(context):
    (first,) = context.run([RING])
    kept = first.copy()
    context.run([np.zeros_like(RING)])[0][:] = 0
    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "takes 1 inputs"),
        ([RING[0]], r"must have the shape \(1, 32, 32, 3\), not \(32, 32, 3\)"),
        ([RING / 128], "must be int8, not float64: quantize it with scale 0.0078125"),
        ({"image": RING}, r"are called \['picture'\], not \['image'\]"),
        ("ring.npy", "a list of arrays or a dict, not str"),
        ([[[1], [2, 3]]], "is no array"),
    ],
)
def test_wrong_inputs(context, inputs, message):
    with pytest.raises(qc.InputError, match=message):
        context.run(inputs)


def test_an_unknown_signature(context):
    with pytest.raises(qc.InputError, match="no signature 'encode'"):
        context.run([RING], signature="encode")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "choose from fp16, quantized"),
        ({"optimization": "O2"}, "choose from prepare, inference, o3"),
        ({"skip_ops": "SOFTMAX"}, "give a list of names"),
        ({"skip_nodes": ["1"]}, "give a list of node indices"),
        ({"vtcm": 2}, "there is no option 'vtcm'"),
        ({"dump_ir": 3}, "give the path of a folder"),
        ({"input_shapes": [(1, 32, 32, 3)]}, "give a dict of shapes"),
        ({"max_partitions": 0}, "1 or more"),
        ({"passes": {"tile": []}}, "names the stage 'tile'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(qc.OptionError, match=message):
        qc.compile(EXAMPLE, **options)


def test_the_bytes_that_an_error_asks_for_are_enough():
    model, options = chain("Whole", shape=(1, 64, 64, 32)), {"op_packages": [toy.package]}
    with pytest.raises(qc.DoesNotFitError, match=r"node 0 \(toy::Whole\)") as caught:
        qc.compile(model, vtcm_mb=0.1, strict=True, **options)
    needed = int(re.search(r"needs (\d+) bytes", str(caught.value))[1])
    assert qc.compile(model, vtcm_mb=needed / 2**20, **options).summary.nodes_delegated == 1


def test_a_node_that_does_not_fit_falls_back_alone():
    model = chain("Flat", "Whole", "Flat", shape=(1, 64, 64, 32))
    with pytest.warns(qc.FallbackWarning, match="node 1 runs on the CPU: it needs 262144 bytes"):
        summary = qc.compile(model, vtcm_mb=0.1, op_packages=[toy.package]).summary
    assert [(fallback.node, fallback.rule) for fallback in summary.fallbacks] == [(1, "fits-tcm")]
    assert summary.partitions == 2
    assert f"a rough {summary.cpu_ms:.3f} ms on the CPU" in str(summary)


def test_strict_names_each_fallback():
    with pytest.raises(qc.UnsupportedError, match=r"node 1 \(RELU6\): RELU6 is in skip_ops"):
        qc.compile(chain("RELU", "RELU6"), skip_ops=["RELU6"], strict=True)


def test_max_partitions_keeps_the_largest():
    model = chain("RELU", "RELU6", "RELU", "RELU")
    summary = qc.compile(model, skip_nodes=[1], max_partitions=1).summary
    assert [(f.node, f.rule) for f in summary.fallbacks] == [(0, "max-partitions"), (1, "skipped")]


def test_input_shapes_are_worked_through():
    context = assert_matches_litert(chain("RELU"))
    resized = qc.compile(chain("RELU"), input_shapes={"x": (2, 5, 3, 4)})
    assert (context.outputs[0].shape, resized.outputs[0].shape) == ((1, 8, 8, 4), (2, 5, 3, 4))


def test_options_that_do_nothing_say_so(caplog, tmp_path):
    qc.compile(chain("RELU"), skip_ops=["relu"], skip_nodes=[1], cache_dir=tmp_path)
    assert [message.split()[0] for message in caplog.messages] == [
        "skip_ops",
        "skip_nodes",
        "nothing",
    ]


def test_an_unknown_instruction_set_is_refused_at_load(context):
    with pytest.raises(qc.OptionError, match="'neon'"):
        qc.load(context.to_bytes(), instruction_set="neon")


def test_another_signatures_fallbacks_are_not_silent():
    model = ModelBuilder()
    for key, builder, op in (("a", model, "RELU"), ("b", model.subgraph(), "ZEROS_LIKE")):
        source = builder.input((1, 4))
        builder.set_outputs(result := builder.op(op, [source], builder.tensor((1, 4))))
        builder.signature(key, {"x": source}, {"y": result})
    context = qc.compile(model.build())
    assert "signature 'b' has 1 node on the CPU" in str(context.summary)
    assert [fallback.op for fallback in context.signature_summary("b").fallbacks] == ["ZEROS_LIKE"]


def test_new_shapes_reach_through_a_composite_that_stays_on_the_cpu():
    model = ModelBuilder()
    body = model.subgraph()
    body.set_outputs(body.op("SIGN", [body.input((1, 4))], body.tensor((1, 4))))
    inner = model.tensor((1, 4))
    options = {"name": "sign", "decomposition_subgraph_index": body.index}
    options["composite_attributes"] = list(flexbuffers.Dumps({}))
    model.op("STABLEHLO_COMPOSITE", [model.input((1, 4))], inner, **options)
    source = model.build([model.op("RELU", [inner], model.tensor((1, 4)))])
    context = qc.compile(source, input_shapes={0: (3, 4)})
    assert context.run([np.full((3, 4), 5, np.float32)])[0].tolist() == [[1] * 4] * 3


def test_a_long_chain_needs_no_recursion():
    model = chain(*["Flat"] * 5000, shape=(1, 4))
    assert qc.compile(model, op_packages=[toy.package]).summary.nodes_delegated == 5000


@pytest.mark.parametrize("optimization", ["inference", "o3"])
def test_the_passes_give_on_the_ir_what_the_search_found(optimization, tmp_path, capsys):
    options = {"vtcm_mb": 0.04, "optimization": optimization}
    dumped = qc.compile(EXAMPLE, dump_ir=tmp_path, **options)
    assert dumped.to_bytes() == qc.compile(EXAMPLE, **options).to_bytes()
    files = sorted(tmp_path.glob("*.mlir"))
    assert len(files) == 12
    for before, after in pairwise(files[:6]):
        assert opt([str(before), "-p", after.stem[3:]]) == 0
        assert capsys.readouterr().out == after.read_text()
    for file in files[6:]:
        assert opt([str(file)]) == 0
        assert capsys.readouterr().out == file.read_text()


def test_a_pass_of_the_users_own():
    @dataclass(frozen=True)
    class DropInversions(ModulePass):
        name = "drop-inversions"

        def apply(self, ctx, module):
            for op in [op for op in module.walk() if isinstance(op, qhpi.PackageOp)]:
                op.results[0].replace_all_uses_with(op.operands[0])

    passes = {"tfl-lower": [DropInversions()]}
    context = qc.compile(chain("Flat"), op_packages=[toy.package], passes=passes)
    assert (context.run([np.full((1, 8, 8, 4), 7, np.uint8)])[0] == 7).all()
