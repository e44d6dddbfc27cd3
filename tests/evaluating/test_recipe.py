"""`find_recipe`, and the quantizer that it tries recipes with."""

import json
import re

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from qcompiler.evaluating.quantizer import calibrate
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.shapes import FLOAT, IMAGENET, INT8, PHOTOS, pictures
from tests.support.shared import export_path

DATA = np.random.default_rng(0).choice([-1.0, 1.0], (8, 1, 16)).astype(np.float32)


def with_a_dead_channel():
    """Node 1 has a channel of tiny weights and a large bias, which 32 bits cannot hold."""
    weights = np.random.default_rng(1).normal(0, 0.25, (3, 16, 16)).astype(np.float32)
    weights[1, 0], biases = 1e-12, np.zeros((3, 16), np.float32)
    biases[1, 0] = 3
    model = ModelBuilder()
    x = model.input((1, 16))
    for number, operands in enumerate(zip(weights, biases, strict=True)):
        result = model.tensor((1, 16), name=f"block[{number}]/dense;")
        x = model.op("FULLY_CONNECTED", [x, *map(model.constant, operands)], result)
    return model.build([x])


def test_only_the_harmful_layer_stays_in_float(tmp_path, capsys):
    (model := tmp_path / "model.tflite").write_bytes(with_a_dead_channel())
    np.save(data := tmp_path / "data.npy", DATA)
    given = ["evaluate", str(model), "--data", str(data), "--recipe", str(tmp_path / "r.json")]
    assert main([*given, "--min-snr-db", "10", "--json"]) == 0
    recipe = json.loads(capsys.readouterr().out)[0]["recipe"]
    layers = [(layer["node"], layer["type"], layer["note"]) for layer in recipe["layers"]]
    assert layers[0] == (1, "float", "its bias overflows")
    assert sorted(layers[1:]) == [(0, "int8", None), (2, "int8", None)]
    assert recipe["integer_share"] == pytest.approx(2 / 3)
    first, *rules = json.loads((tmp_path / "r.json").read_text())
    assert first == {"regex": ".*", "operation": "*", "algorithm_key": "no_quantize"}
    assert [r["op_config"]["activation_tensor_config"]["num_bits"] for r in rules] == [8, 8]
    scopes = [f"block[{number}]/dense;;" for number in range(3)]
    assert [[*filter(re.compile(r["regex"]).search, scopes)] for r in rules] == [
        [scopes[0]],
        [scopes[2]],
    ]
    assert main([*given, "--min-snr-db", "200"]) == 3
    assert "MISSED" in capsys.readouterr().out


def test_the_preview_meets_the_goal_on_the_npu():
    data = pictures(10)[0]
    recipe = qc.find_recipe(FLOAT, data, min_snr_db=45, workers=1)
    row = qc.evaluate(FLOAT, recipe.preview, data, layer_samples=0)[1]
    assert row["snr_db"] == pytest.approx(recipe.reached["snr_db"])
    assert (row["snr_db"] >= 45, row["cpu_nodes"], row["partitions"]) == (True, 0, 1)
    assert row["latency_ms"] == recipe.summary.latency_ms
    assert [tensor.type for tensor in read_model(recipe.preview).subgraphs[0].inputs] == ["FLOAT32"]


def test_large_float_weights_are_stored_in_16_bits():
    model = ModelBuilder()
    weights = model.constant(np.random.default_rng(0).normal(size=(256, 16)).astype(np.float32))
    y = model.op("FULLY_CONNECTED", [model.input((1, 16)), weights, None], model.tensor((1, 256)))
    recipe = qc.find_recipe(source := model.build([y]), DATA, min_snr_db=60)
    assert [rule["algorithm_key"] for rule in recipe.rules] == ["no_quantize", "float_casting"]
    assert recipe.is_met and len(recipe.preview) < 0.55 * len(source)


def test_calibration_is_a_moving_average():
    ranges = {}
    for high in (10, 30):
        calibrate(ranges, {7: np.float32([-1, high])})
    assert ranges == {7: pytest.approx((-1, 11))}


@pytest.mark.parametrize(
    ("model", "goal", "message"),
    [(INT8, {}, "is quantized already"), (FLOAT, {"min_top1_agreement": 95}, "from 0 to 1")],
)
def test_a_mistake_is_one_message(model, goal, message):
    with pytest.raises(qc.Error, match=message):
        qc.find_recipe(model, pictures(1)[0], **goal)


@pytest.mark.full
def test_a_recipe_mends_mobilenet_v3():
    model, photos = export_path("mobilenetv3_fp32"), sorted(PHOTOS.iterdir())
    recipe = qc.find_recipe(model, photos[:12], **IMAGENET)
    row = qc.evaluate(model, recipe.preview, photos[12:], **IMAGENET)[1]
    assert row["top1_agreement"] >= 0.9 and recipe.integer_share >= 0.5
    assert (row["partitions"], row["cpu_nodes"], row["obstacles"]) == (1, 0, 0)
