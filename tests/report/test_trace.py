"""Chrome trace JSON."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

import qcompiler as qc
from tests.support.reports import EXAMPLE, squeeze_and_excite


@pytest.mark.parametrize(
    ("model", "options"),
    [(EXAMPLE, {"skip_nodes": [4], "vtcm_mb": 1 / 32}), (squeeze_and_excite(), {"vtcm_mb": 1 / 8})],
    ids=["partitions", "spills"],
)
def test_a_trace_has_a_track_for_each_unit_and_no_overlaps(model, options, tmp_path):
    context = qc.compile(model, hvx_threads=2, **options)
    context.report.save_trace(path := tmp_path / "trace.json")
    events = json.loads(path.read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "X", "C"}
    assert all(type(event["pid"]) is int and type(event["name"]) is str for event in events)

    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert list(names.values()) == ["host", "critical path", "HMX", "HVX 0", "HVX 1", "DMA"]
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        assert event["ts"] >= 0
        assert event["dur"] > 0
        tracks[names[event["tid"]]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in tracks.values():
        assert all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))

    summary = context.summary
    assert len(tracks["host"]) == summary.partitions
    assert max(tracks["critical path"])[1] == pytest.approx(summary.npu_ms * 1e3, abs=2e-3)
    counter = [event["args"]["bytes"] for event in events if event["ph"] == "C"]
    assert (max(counter), counter[-1]) == (summary.tcm_peak_bytes, 0)
