"""Import, then export. The `tflite` package reads the files back, as a reader that is not ours."""

import io
import zipfile

import numpy as np
import pytest
import tflite
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.number_types import Int32Flags
from xdsl.context import Context
from xdsl.transforms.dead_code_elimination import DeadCodeElimination

import qcompiler as qc
from qcompiler import tfl
from qcompiler.cli.opt import main as opt
from qcompiler.litert.child import LiteRTError
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.litert.oracle import run_oracle
from qcompiler.passes.dump import write_module
from qcompiler.tflite import writer
from qcompiler.tflite.options import ALL_OPTIONS, Enum, stored_as
from qcompiler.tflite.reader import map_model, read_model
from qcompiler.tflite.records import names_subgraphs
from tests.support import shared
from tests.support.mixed import accumulator, sandwich
from tests.support.models import ModelBuilder
from tests.support.reports import EXAMPLE


def listed(table, field):
    count = getattr(table, f"{field}Length")()
    if count and hasattr(table, f"{field}AsNumpy"):
        return getattr(table, f"{field}AsNumpy")().tolist()
    return [getattr(table, field)(at) for at in range(count)]


def contents(data):
    """Return what a file says, whatever the order of its tables and buffers."""
    model = tflite.Model.GetRootAs(data)

    def stored(index):
        buffer = model.Buffers(index)
        if buffer.Offset() > 1:
            return bytes(data[buffer.Offset() : buffer.Offset() + buffer.Size()])
        return buffer.DataAsNumpy().tobytes() if buffer.DataLength() else b""

    def tensor(own):
        found, shape = own.Quantization(), listed(own, "Shape")
        numbers = [listed(found, f) if found else [] for f in ("Scale", "ZeroPoint", "Min", "Max")]
        roles = own.IsVariable(), bool(own.Sparsity()), listed(own, "ShapeSignature") or shape
        return (
            own.Name() or b"",
            own.Type(),
            shape,
            repr(numbers),
            roles,
            hash(stored(own.Buffer())),
        )

    def node(own):
        code = model.OperatorCodes(own.OpcodeIndex())
        # The package's own BuiltinCode() takes the old field for every number below 127.
        number = max(code._tab.GetSlot(10, 0, Int32Flags), code.DeprecatedBuiltinCode())
        op = number, code.CustomCode(), code.Version()
        return op, [listed(own, f) for f in ("Inputs", "Outputs", "Intermediates", "CustomOptions")]

    def signature(own):
        sides = (listed(own, side) for side in ("Inputs", "Outputs"))
        names = [[(entry.Name(), entry.TensorIndex()) for entry in side] for side in sides]
        return own.SignatureKey(), own.SubgraphIndex(), names

    graphs = listed(model, "Subgraphs")
    return {
        "tensors": [[*map(tensor, listed(graph, "Tensors"))] for graph in graphs],
        "nodes": [[*map(node, listed(graph, "Operators"))] for graph in graphs],
        "edges": [(g.Name() or b"", listed(g, "Inputs"), listed(g, "Outputs")) for g in graphs],
        "signatures": [*map(signature, listed(model, "SignatureDefs"))],
        "metadata": [(own.Name(), stored(own.Buffer())) for own in listed(model, "Metadata")],
        "description": model.Description() or b"",
        "archive": members(data),
    }


def members(data):
    if not zipfile.is_zipfile(file := io.BytesIO(data)):
        return None
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_round_trip(source, input_shapes=None):
    before = bytes(map_model(source))
    try:
        model = read_model(before)
        calls = {}
        for key, index in [(own.key, own.subgraph) for own in model.signatures] or [(None, 0)]:
            inputs = seeded_inputs(model.subgraphs[index])
            calls[key] = inputs, run_oracle(source, inputs, signature=key).outputs
    except (LiteRTError, qc.InputError):  # The file must still say the same.
        calls = {}
    after = qc.export_tflite(qc.import_model(source))
    assert contents(after) == contents(before)
    assert len(after) <= 1.05 * len(before)
    assert qc.export_tflite(qc.import_model(after)) == after
    for key, (inputs, outputs) in calls.items():
        np.testing.assert_equal(run_oracle(after, inputs, signature=key).outputs, outputs)


@pytest.mark.parametrize(
    "name",
    ["01", "13", "14", "mnist_lstm_int8"],
)
def test_a_round_trip_keeps_the_model(name):
    assert_round_trip(shared.model_path(name))


# Fault 45 makes LiteRT read past a buffer, and 29 has its weights in another file.
EVERY_FILE = [
    *[(shared.model_path, name) for name in shared.MODEL_NAMES + shared.CASE_NAMES],
    *[(shared.fault_path, name) for name in shared.FAULT_NAMES if name[:2] not in ("29", "45")],
    *[(shared.export_path, name) for name in shared.EXPORT_NAMES],
]


@pytest.mark.full
@pytest.mark.parametrize(("find", "name"), EVERY_FILE, ids=[name for _, name in EVERY_FILE])
def test_a_round_trip_keeps_every_shared_file(find, name):
    assert_round_trip(find(name))


def odd_model():
    """Has each part of a file that no lowering looks at."""
    m = ModelBuilder()
    x = m.input((1, 64), name="x;é\n", shape_signature=(-1, 64))
    scales = m.constant(np.full((2, 2), 0.5, np.float16), name="scales")
    weights = m.constant(np.arange(128).reshape(2, 64) % 16 - 8, "int4")
    m.graph.tensors[weights].quantization = parameters = schema.QuantizationParametersT()
    parameters.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    parameters.details = schema.BlockwiseQuantizationT(scales, -1, 32)
    y = m.op("FULLY_CONNECTED", [x, weights, None], m.tensor((1, 2), name="y"))
    m.model.operatorCodes[0].version = 13
    m.graph.tensors[y].quantization = schema.QuantizationParametersT(min=[-1.5], max=[2.5])
    m.store(m.tensor((3,), "bfloat16"), b"abcdef")
    m.graph.tensors[m.tensor((128,), "int4")].buffer = m.graph.tensors[weights].buffer
    m.model.buffers.append(schema.BufferT(list(b"labels, please")))
    m.model.metadata = [schema.MetadataT("TFLITE_METADATA", len(m.model.buffers) - 1)]
    m.model.description = "odd"
    m.signature("serve", {"in": x}, {"out": y, "again": y})
    with zipfile.ZipFile(file := io.BytesIO(m.build(y)), "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    return file.getvalue()


@pytest.mark.parametrize("source", [odd_model, accumulator])
def test_nothing_is_lost_in_a_file_or_in_the_text(source, tmp_path):
    exported = qc.export_tflite(module := qc.import_model(source()))
    assert contents(exported) == contents(source())
    write_module(module, tmp_path / "model.mlir")
    assert qc.export_tflite(qc.import_model(tmp_path / "model.mlir")) == exported


def test_an_appended_archive_counts_its_offsets_from_the_start_of_the_file():
    exported = qc.export_tflite(qc.import_model(odd_model()))
    directory = int.from_bytes(exported[-6:-2], "little")
    member = int.from_bytes(exported[directory + 42 : directory + 46], "little")
    assert (exported[directory:][:4], exported[member:][:4]) == (b"PK\1\2", b"PK\3\4")


def test_narrow_weights_stay_packed_shared_and_in_place_inside_a_bundle():
    bundle = np.frombuffer(bytes(64) + odd_model(), np.uint8)
    module = qc.import_model(bundle.data[64:])
    values = [op.properties["value"].data for op in module.walk() if op.name == "tfl.constant"]
    first, second = (own for own in values if getattr(own, "stored", bundle).size == 64)
    assert first is second
    assert np.shares_memory(first.stored, bundle)
    graph = schema.ModelT.InitFromPackedBuf(qc.export_tflite(module), 0).subgraphs[0]
    assert graph.tensors[2].buffer == graph.tensors[-1].buffer


def test_the_scales_of_blocks_outlive_dead_code_elimination():
    DeadCodeElimination().apply(Context(), module := qc.import_model(odd_model()))
    x = np.linspace(-1, 1, 64, dtype="f")[None]
    (expected,) = run_oracle(odd_model(), [x], kernels="default").outputs
    assert expected.any()
    (found,) = run_oracle(qc.export_tflite(module), [x], kernels="default").outputs
    np.testing.assert_equal(found, expected)
    np.testing.assert_equal(qc.compile(module, skip_nodes=[0]).run([x])[0], expected)


def test_every_option_of_every_builtin_comes_back(tmp_path):
    m = ModelBuilder()
    m.subgraph(), m.subgraph()
    x = m.input((1,))
    for op, table in ALL_OPTIONS.items():
        options = {}
        for name, slot, kind, default in table.fields:
            python_type, code = stored_as(kind)
            values = {int: 1 + slot % 2, float: slot + 0.1, bool: not default, str: "text"}
            values |= {tuple: [code == "?" or 2, code == "?" or 1], bytes: [0, 255]}
            options[name] = 1 if isinstance(kind, Enum) else values[python_type]
            assert not names_subgraphs(name) or np.max(options[name]) <= 2
        wanted = tfl.op_class(op).OPERANDS
        results = [m.tensor((1,)) for _ in range(1 if wanted.results is None else wanted.results)]
        m.op(op, [x] * len(wanted.names), results, table=table.name, **options)
    write_module(qc.import_model(source := m.build(x)), tmp_path / "all.mlir")
    exported = qc.export_tflite(qc.import_model(tmp_path / "all.mlir"))
    before, after = (schema.ModelT.InitFromPackedBuf(own, 0) for own in (source, exported))
    for old, new in zip(before.subgraphs[0].operators, after.subgraphs[0].operators, strict=True):
        tables = (own.builtinOptions or own.builtinOptions2 for own in (old, new))
        np.testing.assert_equal(*map(vars, tables))


def test_an_op_that_is_newer_than_our_schema_keeps_its_options(tmp_path):
    m = ModelBuilder()
    options = {"offset_dims": (3, 2**40), "index_vector_dim": -7, "slice_sizes": (5,)}
    y = m.op(
        "STABLEHLO_GATHER",
        [m.input((1,))],
        m.tensor((1,)),
        table="StablehloGatherOptions",
        **options,
    )
    m.model.operatorCodes[0].builtinCode = 999
    write_module(qc.import_model(m.build(y)), path := tmp_path / "new.mlir")
    assert 'tfl.opaque "BUILTIN_999"' in path.read_text()
    after = schema.ModelT.InitFromPackedBuf(qc.export_tflite(qc.import_model(path)), 0)
    kept = after.subgraphs[0].operators[0].builtinOptions2
    assert after.operatorCodes[0].builtinCode == 999
    assert ([*kept.offsetDims], kept.indexVectorDim, [*kept.sliceSizes]) == ([3, 2**40], -7, [5])
    with pytest.raises(qc.ModelError, match="LiteRT failed"):
        qc.compile(path)


def test_metadata_about_positions_goes_once_the_model_is_edited():
    m = ModelBuilder()
    x = m.input((1,))
    m.op("ABS", [x], m.tensor((1,)))
    m.model.metadata = [schema.MetadataT(name, 0) for name in ("OfflineMemoryAllocation", "mine")]
    module = qc.import_model(m.build(m.op("NEG", [x], m.tensor((1,)))))
    assert len(read_model(qc.export_tflite(module)).metadata) == 2
    DeadCodeElimination().apply(Context(), module)
    assert [name for name, _ in read_model(qc.export_tflite(module)).metadata] == ["mine"]


def test_weights_too_large_for_a_flatbuffer_go_by_offset(monkeypatch):
    expected = qc.compile(sandwich(), skip_nodes=[0]).run([x := np.arange(8, dtype="i1")[None]])
    monkeypatch.setattr(writer, "_MOST_INLINE_BYTES", 16)
    context = qc.load(qc.compile(sandwich(), skip_nodes=[0]).to_bytes())
    assert read_model(context._blob.remainder).offset_alignment
    np.testing.assert_equal(context.run([x]), expected)


@pytest.mark.parametrize("source", [sandwich, accumulator])
def test_a_module_and_the_dump_of_each_stage_compile_to_the_same_blob(source, tmp_path):
    expected = qc.compile(source(), dump_ir=tmp_path).to_bytes()
    assert qc.compile(qc.import_model(source())).to_bytes() == expected
    *models, lowered = sorted(tmp_path.glob("*-import.mlir")) + sorted(
        tmp_path.glob("*-tfl-*.mlir")
    )
    for path in models:
        assert qc.compile(path).to_bytes() == expected
    with pytest.raises(qc.ModelError, match="only the IR before tfl-lower is a whole model"):
        qc.compile(lowered)


def test_a_compile_leaves_its_module_alone_and_caches_by_its_content(tmp_path):
    text = str(module := qc.import_model(sandwich()))
    cache = {"cache_dir": tmp_path, "model_token": "m"}
    first = qc.compile(module, **cache)
    assert str(module) == text
    next(
        op for op in module.walk() if op.name == "tfl.fully_connected"
    ).fused_activation_function = "RELU"
    assert qc.compile(module, **cache).to_bytes() != first.to_bytes()
    assert "RELU" not in str(first.report.ir["import"])


def test_a_model_may_be_exported_into_its_own_file(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(sandwich())
    module = qc.import_model(path)
    with path.open("wb") as file:
        file.write(qc.export_tflite(module))
    assert contents(path.read_bytes()) == contents(sandwich())


def test_the_command_writes_a_model(tmp_path, capsys):
    path = tmp_path / "out.tflite"
    assert opt([str(EXAMPLE), "-p", "cse,dce", "-o", str(path)]) == 0
    inputs = seeded_inputs(read_model(path).subgraphs[0])
    np.testing.assert_equal(run_oracle(path, inputs).outputs, run_oracle(EXAMPLE, inputs).outputs)
    assert opt([str(EXAMPLE), "--through", "tfl-lower", "-o", str(path)]) == 1
    assert "only the IR before tfl-lower" in capsys.readouterr().err
