import json

import pytest

import qcompiler as qc
from qcompiler.calibrating.measurements import read_measurements
from qcompiler.cli.main import main
from qcompiler.targets import load_target
from qcompiler.targets.ranges import figure_ranges
from tests.support.shared import ROOT, model_path

MODEL = ROOT / "examples" / "shapes_int8.tflite"
NAMES = (
    "mlperf_tiny_resnet8_int8",
    "mlperf_tiny_vww_int8",
    "kws_ds_cnn_16x8",
    "attention_matmul_16x8",
)


def table_of(folder, times):
    path = folder / "times.csv"
    path.write_text("model,latency_ms\n" + "".join(f"{m},{ms}\n" for m, ms in times.items()))
    return str(path)


def test_a_device_that_is_slower_gets_its_own_times_and_error(tmp_path, capsys):
    models = [MODEL, *map(model_path, NAMES)]
    times = {m: 1.5 * qc.compile(m, runtime="qnn").summary.latency_ms for m in models}
    output = tmp_path / "mine.toml"
    assert main(["calibrate", table_of(tmp_path, times), "-o", str(output), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    for (model, measured), row in zip(times.items(), result["rows"], strict=True):
        summary = qc.compile(model, target=output, runtime="qnn").summary
        assert summary.latency_ms == pytest.approx(measured, rel=0.05)
        assert row["before_ms"] == pytest.approx(measured / 1.5)
    assert summary.target == "mine" and summary.latency_error.p90 >= result["error"]["p90"] > 0
    floats = qc.compile(model_path("attention_composite_fp32"), target=output).summary
    assert floats.latency_error is None and "for float_" in floats.latency_caveat


def test_no_time_takes_a_figure_out_of_its_range_and_few_models_state_no_error(tmp_path, capsys):
    output = tmp_path / "mine.toml"
    assert main(["calibrate", table_of(tmp_path, {MODEL: 1}), "-o", str(output)]) == 0
    text, target = capsys.readouterr().out, load_target(output)
    assert "No error is stated" in text and "ranges: " in text and target.error is None
    assert target.machine.call_us == 450
    summary = str(qc.compile(MODEL, target=output).summary)
    assert "fitted figures, as that takes 5 families" in summary and "uncalibrated" not in summary
    for name, (low, high, *_) in figure_ranges(target).items():
        assert low <= getattr(target.machine, name) <= high


@pytest.mark.parametrize(
    "text",
    [
        "model,latency_ms\na.tflite,1.5\n",
        '\ufeffModel; Latency ms\r\n\r\n"a.tflite" ; 1.5\r\n;\r\n',
        "note\treference_ms\tmodel\nfast\t1.5\ta.tflite",
        "sep=;\nTimes on my phone\nModel;Latency (ms)\na.tflite;1,5 ms\n",
        "model,latency_ms\n\xa0a.tflite\xa0,\xa01.5\xa0ms\n",
        'latency_ms,model\n1.5,\xa0"a.tflite"\xa0\n',
        "model,latency_ms\n\u200ba.tflite\u202f,1.5\n",
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_measurements(tmp_path / "t.csv") == [(tmp_path / "a.tflite", 1.5, None, "a")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model,ms\na,1", "must name the columns model and latency_ms"),
        ("model,latency_ms\n", "it has no rows"),
        ("model,latency_ms\na,1,5", "line 2: it has more cells than the header"),
        ("model;latency_ms\na;1,500", "line 2: latency_ms is '1,500'"),
        ("model,latency_ms\na,nan", "line 2: latency_ms is 'nan'"),
        ("model,latency_ms\n,1", "line 2: it names no model"),
        ("model,latency_ms\nabsent.tflite,1", "cannot calibrate on absent.tflite"),
        ("model,latency_ms\n~\0,1", "cannot calibrate on ~"),
        ("model,latency_ms,target\na,1,sm8550\na,1,8gen3", "sm8550, sm8650: choose one"),
        ("model,latency_ms,target\na,1,gpu", "only a Hexagon"),
    ],
)
def test_a_bad_table_is_named(tmp_path, capsys, text, message):
    (tmp_path / "t.csv").write_text(text)
    assert main(["calibrate", str(tmp_path / "t.csv")]) == 1
    assert message in capsys.readouterr().err


def test_a_no_break_space_in_a_name_is_a_space_unless_a_file_has_it(tmp_path):
    (tmp_path / "as\xa0is.tflite").touch()
    text = "model,latency_ms,family\nmy\xa0net.tflite,1,a\xa0b\nas\xa0is.tflite,1,a b\n"
    (tmp_path / "t.csv").write_text(text, "utf-8")
    rows = [(row.model.name, row.family) for row in read_measurements(tmp_path / "t.csv")]
    assert rows == [("my net.tflite", "a b"), ("as\xa0is.tflite", "a b")]
