import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from qcompiler.compiling.origin import SourceModel
from tests.support.bundles import CHUNK, MODEL, decoder, litertlm
from tests.support.models import ModelBuilder

KEYS = [f"prefill_{CHUNK}", "decode"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("signatures") / "decoder.litertlm"
    path.write_bytes(litertlm((MODEL, None, decoder())))
    return str(path)


@pytest.fixture(scope="module")
def context(bundle):
    return qc.compile(bundle, runtime="qnn")


def test_the_summary_lists_each_signature_and_labels_its_own(context):
    summary, (prefill, decode) = context.summary, map(context.signature_summary, KEYS)
    assert (summary.signature, summary.latency_ms) == (KEYS[0], prefill.latency_ms)
    first, step = summary.signatures.values()
    assert (first.latency_ms, step.latency_ms) == (prefill.latency_ms, decode.latency_ms)
    assert first.tokens_per_second == pytest.approx(1e3 * CHUNK / prefill.latency_ms)
    assert step.tokens_per_second == pytest.approx(1e3 / decode.latency_ms)
    assert (first.first_token_ms, step.first_token_ms) == (first.latency_ms + step.latency_ms, None)
    assert all(
        text in str(summary) for text in ("In signature 'prefill_4'", "tokens/s", "first token")
    )
    assert summary.to_dict()["signatures"]["decode"]["tokens"] == 1


@pytest.mark.parametrize(
    ("width", "options", "bound"),
    [(2048, {}, "DDR traffic"), (2048, {"skip_nodes": [0]}, "the CPU"), (8, {}, "calling the NPU")],
)
def test_what_bounds_a_signature(width, options, bound):
    m = ModelBuilder()
    x, weights = m.input((1, width)), m.constant(np.ones((width, width), "f"))
    y = m.op("FULLY_CONNECTED", [x, weights, None], m.tensor((1, width)))
    m.signature("decode", {"latent": x}, {"y": y})
    (row,) = qc.compile(m.build(y), **options).summary.signatures.values()
    assert (row.bound, row.tokens_per_second) == (bound, None), "an autoencoder takes no tokens"


def test_report_covers_all_or_one_and_tries_each_remedy_once(bundle, capsys, tmp_path, monkeypatch):
    tried, recompile = [], SourceModel.recompile
    spy = lambda self, watch=None, **own: (tried.append(own), recompile(self, watch, **own))[1]  # noqa: E731
    monkeypatch.setattr(SourceModel, "recompile", spy)
    command = ["report", bundle, "--runtime", "qnn", "--hvx-threads", "1"]
    files = ["--trace", str(tmp_path / "t.json"), "--nodes-csv", str(tmp_path / "n.csv")]
    assert not main([*command, "--json", *files])
    assert [own["summary"]["signature"] for own in json.loads(capsys.readouterr().out)] == KEYS
    assert tried.count({"hvx_threads": None}) == 1
    assert all(key in (tmp_path / name).read_text() for key in KEYS for name in ("t.json", "n.csv"))
    assert not main([*command, "--signature", "decode"])
    text = capsys.readouterr().out
    assert "In signature 'decode'" in text
    assert "In signature 'prefill" not in text
    assert main([*command, "--signature", "encode"]) == 1


def test_sweep_and_compare_cover_all_or_one(bundle, context):
    with ThreadPoolExecutor(1) as executor:
        rows = qc.sweep(bundle, executor=executor, runtime="qnn")
        (row,) = qc.sweep(bundle, executor=executor, runtime="qnn", signature="decode")
    assert [own["signature"] for own in rows] == KEYS
    assert row == rows[1]
    assert row["tokens_per_second"] == context.summary.signatures["decode"].tokens_per_second
    assert list(qc.compare(context, context).signatures) == KEYS
    assert str(qc.compare(context, context)).count("tokens per second") == 2
    one = qc.compare(context, context, signature="decode")
    assert (list(one.signatures), one.figures[0]["after"]) == (["decode"], row["latency_ms"])
