import random
import struct

import numpy as np
import pytest
import xxhash
from msgspec.structs import replace

from qcompiler.errors import BlobError, Error, OutputError
from qcompiler.qhpi import Layout
from qcompiler.runtime.blob import Blob, blob_chunks, read_blob, write_blob
from qcompiler.runtime.executor import Executor
from qcompiler.runtime.manifest import Entry, Graph, Manifest, NodeInfo, Partition, TensorInfo
from qcompiler.runtime.program import Memory, Piece, Region, Unit, View
from qcompiler.runtime.timing.bound import lower_bound_cycles
from qcompiler.runtime.timing.simulation import simulate
from qcompiler.runtime.timing.traffic import traffic
from tests.support.programs import (
    IMAGE,
    MACHINE,
    ORIGIN,
    PAGE,
    RESIDUAL_RESULT,
    SHAPE,
    edited,
    residual,
)

PLAN = residual()


def make_blob(program=PLAN.program, signatures=(), **graph_changes):
    tensors = [TensorInfo(index, f"é{index}", "UINT8", SHAPE, 0.5, 3) for index in range(2)]
    nodes = [NodeInfo(0, "TOY", "toy", (0, -1), (1,), 0, PAGE, 0, None, None)]
    graph = Graph(0, "main", (0,), (1,), tensors, nodes, [Partition((0,), (0,), (1,), program)])
    graphs = [replace(graph, **graph_changes)]
    manifest = Manifest(
        "0", "m", "sm8650", "htp", 2048, None, {"a": 1}, {"toy": "0"}, graphs, list(signatures)
    )
    return Blob(manifest, [*PLAN.constants, np.arange(3, dtype=np.uint8)], b"remainder")


def encoded(blob):
    return b"".join(blob_chunks(blob))


def resealed(data):
    return bytes(data[:-8]) + xxhash.xxh3_64_digest(bytes(data[:-8]))


def with_field(offset, value):
    return resealed(GOOD[:offset] + struct.pack("<Q", value) + GOOD[offset + 8 :])


GOOD = encoded(make_blob())
INDEX_OFFSET = struct.unpack_from("<Q", GOOD, 24)[0]


@pytest.mark.parametrize("from_file", [False, True])
def test_a_blob_comes_back_as_it_was_and_runs(tmp_path, from_file):
    write_blob(make_blob(), path := tmp_path / "model.qctx")
    blob = read_blob(path if from_file else path.read_bytes())
    assert blob.manifest == make_blob().manifest
    assert bytes(blob.remainder) == b"remainder"
    assert encoded(blob) == GOOD
    assert all(c.ctypes.data % 128 == 0 and not c.flags.writeable for c in blob.constants)
    program = blob.manifest.graphs[0].partitions[0].program
    [result] = Executor(program, blob.constants, PLAN.registry).run([IMAGE])
    assert np.array_equal(result, RESIDUAL_RESULT)


def test_a_loaded_blob_can_be_saved_over_its_own_file(tmp_path):
    write_blob(make_blob(), path := tmp_path / "model.qctx")
    blob = read_blob(path)
    write_blob(blob, path)
    assert path.read_bytes() == encoded(blob) == GOOD


def test_paths_that_hold_no_blob(tmp_path):
    (tmp_path / "empty").touch()
    for name, message in [("missing", "cannot read"), ("", "not a file"), ("empty", "is empty")]:
        with pytest.raises(BlobError, match=message):
            read_blob(tmp_path / name)
    with pytest.raises(OutputError, match="cannot write"):
        write_blob(make_blob(), tmp_path / "missing" / "model.qctx")


DAMAGED_FILES = {
    "is empty": b"",
    "is a TFLite model": b"\x1c\0\0\0TFL3" + bytes(40),
    "is not a context blob": b"<!doctype html>",
    "cut short, at 5 bytes": GOOD[:5],
    f"cut short, at 100 of {len(GOOD)} bytes": GOOD[:100],
    "its checksum is wrong": GOOD[:200] + b"?" + GOOD[201:],
    "format version 3, which is newer": with_field(8, 3),
    "its header is inconsistent": with_field(24, len(GOOD)),
    "is damaged: Expected `object`": with_field(24, 32),
}


@pytest.mark.parametrize("message", DAMAGED_FILES)
def test_a_damaged_file_is_named(message):
    with pytest.raises(BlobError, match=message):
        read_blob(DAMAGED_FILES[message])


@pytest.mark.parametrize(
    ("field", "index", "changes", "message"),
    [
        ("formats", 0, {"shape": (1,) * 9}, "impossible shape"),
        ("formats", 0, {"shape": (1, 1 << 20, 1 << 20, 1)}, "impossible shape"),
        ("formats", 0, {"shape": (1, 1 << 30, 1, 1), "layout": Layout.CROUTON_8}, "too large"),
        ("formats", 0, {"stepsize": float("nan")}, "stepsize nan"),
        ("formats", 0, {"layout": Layout.ANY}, "no definite type and layout"),
        ("formats", 0, {"layout": ((0, 0), (0, 0))}, "wrong layout"),
        ("formats", 0, {"layout": Layout.CROUTON_8}, "is not flat"),
        ("buffers", 1, {"format": 9}, "format 9, which is missing"),
        ("buffers", 1, {"size": 1}, "has 1 bytes, and its format takes 2048"),
        ("buffers", 1, {"offset": 128}, "misaligned"),
        ("buffers", 1, {"offset": MACHINE.tcm_bytes}, "outside TCM"),
        ("buffers", 1, {"offset": -PAGE}, "Expected `int` >= 0"),
        ("buffers", 5, {"offset": 1 << 39}, "outside SCRATCH"),
        ("buffers", 2, {"offset": 7}, "constant 7, which is missing"),
        ("buffers", 2, {"offset": 1}, "of constant 1, which has 3"),
        ("buffers", 0, {"memory": Memory.SCRATCH}, "outside the input area"),
        ("buffers", 1, {"regions": (Region(0, (0,)),)}, "region of another rank"),
        ("buffers", 1, {"regions": (Region(5, ORIGIN),)}, "refers to tensor 5"),
        ("tasks", 0, {"source": 99}, "reads buffer 99, which is missing"),
        ("tasks", 0, {"target": 2}, "in the CONSTANT area"),
        ("tasks", 0, {"unit": Unit.HMX}, "a transfer on HMX"),
        ("tasks", 0, {"extent": (1, 9, 8, 32)}, "outside the shape"),
        ("tasks", 0, {"waits": (3,)}, "does not come first"),
        ("tasks", 0, {"nodes": (4,)}, "refers to node 4"),
        ("tasks", 2, {"slices": 2}, "2 slices on HMX"),
        ("tasks", 2, {"outputs": ()}, "has no output"),
        ("tasks", 2, {"outputs": (99,)}, "writes buffer 99, which is missing"),
        ("tasks", 2, {"inputs": (View(9, ()),)}, "view of format 9"),
        ("tasks", 2, {"inputs": (View(0, ()),)}, "view of nothing"),
        ("tasks", 2, {"inputs": (View(0, (Piece(99, ORIGIN),)),)}, "reads buffer 99"),
        ("tasks", 2, {"inputs": (View(0, (Piece(1, (0,)),)),)}, "another rank"),
        ("tasks", 2, {"inputs": (View(0, (Piece(0, ORIGIN), Piece(1, ORIGIN))),)}, "spans several"),
    ],
)
def test_a_wrong_record_is_refused_whatever_the_checksum(field, index, changes, message):
    with pytest.raises(BlobError, match=f"is damaged: .*{message}"):
        read_blob(encoded(make_blob(edited(PLAN.program, field, index, **changes))))


@pytest.mark.parametrize(
    ("blob", "message"),
    [
        (make_blob(replace(PLAN.program, issue_order=[0])), "does not list each task once"),
        (make_blob(replace(PLAN.program, outputs=[])), "are paired with the buffers"),
        (make_blob(replace(PLAN.program, machine=MACHINE._replace(clock_ghz=0))), "clock_ghz is 0"),
        (make_blob(outputs=(2,)), "refers to tensor 2, and there are 2"),
        (make_blob(tensors=[TensorInfo(n, "", "INT16", SHAPE, 1, 0) for n in (0, 1)]), "'INT16'"),
        (make_blob(tensors=[TensorInfo(0, "", "INT8", (-1,), 1, 0)]), "tensor 0.*impossible shape"),
        (make_blob(inputs=()), "nothing gives tensor 0 to partition 0"),
        (make_blob(partitions=[]), "refers to partition 0"),
        (make_blob(signatures=[Entry("serve", 1, {}, {})]), "needs graph 1"),
    ],
)
def test_a_wrong_manifest_is_refused(blob, message):
    with pytest.raises(BlobError, match=message):
        read_blob(encoded(blob))


def test_any_change_to_the_index_ends_in_a_result_or_an_error():
    generator, results = random.Random(0), 0
    for _ in range(2000):
        data = bytearray(GOOD)
        at = generator.randrange(INDEX_OFFSET, len(data) - 8)
        data[at] = generator.choice([0, 1, 2, 9, data[at] ^ 1, generator.randrange(256)])
        try:
            blob = read_blob(resealed(data))
            program = blob.manifest.graphs[0].partitions[0].program
            traffic(program, simulate(program))
            lower_bound_cycles(program)
            executor = Executor(program, blob.constants, PLAN.registry)
            executor.run([IMAGE])
            executor.run([IMAGE], checked=True)
            results += 1
        except Error:
            pass
    assert 100 < results < 1900
