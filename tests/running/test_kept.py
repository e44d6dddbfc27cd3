import os

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.compiling import driver
from tests.support.models import ModelBuilder
from tests.support.movement import QUANTIZATION, noise
from tests.support.narrow import float_product

SHAPE = (1, 2, 512, 64)


def cached_model(dtype):
    """Two signatures write 3 rows and 1 row into a cache, and give its maximum."""
    main, quant = ModelBuilder(), QUANTIZATION.get(dtype, {})
    for m, key, rows in ((main, "prefill", 3), (main.subgraph(), "decode", 1)):
        cache, new = m.input(SHAPE, dtype, **quant), m.input((1, 2, rows, 64), dtype, **quant)
        inputs = {"cache": cache, "new": new, "start": m.input((4,), "int32")}
        updated = m.op("DYNAMIC_UPDATE_SLICE", [*inputs.values()], m.tensor(SHAPE, dtype, **quant))
        peak = m.op("REDUCE_MAX", [updated, m.constant([2])], m.tensor(None, dtype, **quant))
        m.set_outputs([peak, updated])
        m.signature(key, inputs, {"peak": peak, "cache": updated})
    return main.build()


@pytest.mark.parametrize(
    ("dtype", "options"), [("int8", {}), ("float32", {}), ("int16", {"skip_ops": ["REDUCE_MAX"]})]
)
def test_a_kept_cache_lasts_across_calls_and_signatures(dtype, options):
    context = qc.compile(cached_model(dtype), runtime="qnn", **options)
    (cache,) = context.keep().values()
    expected = np.full(SHAPE, -3 if dtype == "int8" else 0, dtype)
    for key, first, rows in (("prefill", 0, 3), ("decode", 3, 1), ("decode", 4, 1)):
        expected[:, :, first : first + rows] = new = noise((1, 2, rows, 64), dtype, first)
        inputs = {"new": new, "start": np.int32([0, 0, first, 0])}
        inputs = [*inputs.values()] if first == 3 else inputs
        peak, result = context.run(inputs, signature=key, checked=first == 4)
        assert result is cache
        np.testing.assert_array_equal(cache, expected)
        np.testing.assert_array_equal(peak, expected.max(2))
    context.reset()
    assert np.ptp(cache) == 0


def test_a_cache_is_updated_in_place():
    context = qc.compile(cached_model("int8"), runtime="qnn")
    assert context.signature_summary("decode").ddr_write_bytes < np.prod(SHAPE) / 20
    given = [noise(SHAPE, "int8"), noise((1, 2, 1, 64), "int8"), np.zeros(4, np.int32)]
    before = given[0].copy()
    context.run(given, signature="decode")
    np.testing.assert_array_equal(given[0], before)  # The caller's own array is left alone.
    cache = context.keep(["cache"])["cache"]
    context.run(given, signature="decode")
    np.testing.assert_array_equal(cache[:, :, 1:], before[:, :, 1:])
    arenas = context._runner._executors[1, 0]._arenas
    assert {array.ctypes.data for array in arenas.apart.values()} == {cache.ctypes.data}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cash"], "no input 'cash' to keep"),
        (["new"], "no output 'new' to keep"),
        ({"cache": "peak"}, r"cannot be kept: it is int8\[1, 2, 512, 64\]"),
    ],
)
def test_what_cannot_be_kept_is_named(names, message):
    with pytest.raises(qc.Error, match=message):
        qc.compile(cached_model("int8"), runtime="qnn").keep(names)


def test_large_weights_stay_in_the_model_whose_file_is_watched(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "MAX_COPIED_BYTES", 1000)
    model, _ = float_product("FULLY_CONNECTED", (1, 512), (96, 512), 4)
    (path := tmp_path / "model.tflite").write_bytes(model)
    context, x = qc.compile(path, runtime="qnn"), np.ones((1, 512), np.float32)
    context.run(x)
    with pytest.raises(qc.Error, match="no input has an output of its name"):
        context.keep()
    os.truncate(path, 100)
    with pytest.raises(qc.Error, match="has been written over since it was compiled"):
        context.run(x)


def test_kept_integers_are_not_read_with_another_scale():
    m = ModelBuilder()
    x = m.input((1, 4), "int8", scale=0.5, zero_point=0, name="x")
    y = m.op("QUANTIZE", [x], m.tensor((1, 4), "int8", scale=0.25, zero_point=0, name="y"))
    context = qc.compile(m.build([y]), runtime="qnn")
    context.keep({"x": "y"})["x"][:] = 3
    assert context.run([])[0].tolist() == [[6] * 4]
    with pytest.raises(qc.InputError, match=r"has scale 0\.5 .* its kept values 0\.25"):
        context.run([])
    assert context.run([np.ones((1, 4), "int8")])[0].tolist() == [[2] * 4]
    context.reset()
    assert not context.run([])[0].any()
