"""Tables, stories and comparisons."""

import csv
import io
import re

import pandas as pd
import pytest

import qcompiler as qc
from qcompiler.compiling.options import CompileOptions
from qcompiler.report.records import Records
from tests.support import mixed
from tests.support.reports import (
    EXAMPLE,
    FORMULA,
    SCRIPT,
    hostile,
    one_convolution,
    squeeze_and_excite,
)
from tests.support.shared import export_path

PARTS = ["compute_cycles", "dma_cycles", "layout_cycles", "waiting_cycles"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (EXAMPLE, {}),
        (EXAMPLE, {"skip_nodes": [4], "vtcm_mb": 1 / 32}),
        (squeeze_and_excite(), {"vtcm_mb": 1 / 8}),
        (mixed.sandwich(), {"backend": "gpu"}),
    ],
    ids=["plain", "partitions", "spills", "gpu"],
)
def test_the_nodes_add_up_to_the_summary(model, options):
    context = qc.compile(model, **options)
    nodes, summary = pd.DataFrame(context.report.nodes), context.summary
    fixed = summary.partitions * CompileOptions(**options).machine.graph_cycles
    assert list(nodes["node"]) == list(range(summary.nodes))
    assert (nodes[PARTS].sum(axis=1) == nodes["cycles"]).all()
    assert nodes["cycles"].sum() + fixed == pytest.approx(summary.cycles, abs=2 * summary.nodes)
    assert nodes["ddr_bytes"].sum() == summary.ddr_read_bytes + summary.ddr_write_bytes
    assert nodes["spill_bytes"].sum() == summary.spill_bytes
    assert (nodes["runs_on"] != "CPU").sum() == summary.nodes_delegated


@pytest.mark.parametrize(
    ("shape", "channels", "padding"),
    [((1, 16, 16, 64), 32, 0), ((1, 16, 16, 64), 8, 0.75), ((1, 16, 12, 64), 48, 1 - 0.75 * 0.75)],
)
def test_padding_is_what_blocks_add_to_a_layer(shape, channels, padding):
    (row,) = qc.compile(one_convolution(shape, channels, 3)).report.nodes
    assert row["hmx_padding_share"] == pytest.approx(padding, abs=1e-3)


def test_a_story_covers_each_decision():
    report = qc.compile(EXAMPLE, vtcm_mb=1 / 16, skip_nodes=[9]).report
    facts = report.story(0).facts
    assert {"rewrites", "tiles", "kernels", "layouts", "placement", "cycles"} <= facts.keys()
    assert "CROUTON_8" in facts["layouts"][0]
    assert report.story(9).facts["runs on"] == ["the CPU"]
    assert "remedy" in str(report.story(9))
    with pytest.raises(qc.OptionError, match="no node 10: the model has 10"):
        report.story(10)


def test_a_comparison_pairs_nodes_and_figures():
    before, after = qc.compile(EXAMPLE), qc.compile(EXAMPLE, skip_nodes=[5])
    comparison = qc.compare(before, after)
    figures = {row["figure"]: row for row in comparison.figures}
    assert figures["partitions"] == {"figure": "partitions", "before": 1, "after": 2, "ratio": 2}
    (pool,) = [row for row in comparison.nodes if row["node"] == 5]
    assert (pool["after_runs_on"], pool["cycles_change"]) == ("CPU", -pool["before_cycles"])
    assert re.search(r"partitions +1 +2 +\+100.0%", str(comparison))


def test_a_layout_picture_has_the_offsets_of_the_layout():
    picture = qc.draw_layout("crouton_8", (1, 9, 16, 40))
    assert "8 blocks of 1x8x8x32, with 65% padding" in repr(picture)
    labels = re.findall(r"<text x=[^>]*>(\w+)<", picture._repr_html_())
    assert labels[:6] == ["0", "4K", "8K", "12K", "0", "2K"]
    assert labels[6:] == [str(32 * pixel) for pixel in range(64)]
    with pytest.raises(qc.OptionError, match="no layout 'crumb'"):
        qc.draw_layout("crumb", (1, 1, 1, 1))
    with pytest.raises(qc.OptionError, match="of rank 4"):
        qc.draw_layout("crouton_8", (8, 8))


def test_names_stay_text_in_every_cell():
    context = qc.compile(hostile())
    report = context.report
    views = [context, report.nodes, report.findings, report.graph(), *map(report.story, range(3))]
    views.append(qc.compare(context, qc.compile(hostile(), skip_nodes=[0, 1])))
    for markup in (view._repr_html_() for view in views):
        assert "<script" not in markup
        assert "<img" not in markup
    assert "&lt;script&gt;alert(1)" in report.story(0)._repr_html_()


def test_names_stay_text_in_a_spreadsheet():
    rows = list(csv.DictReader(io.StringIO(qc.compile(hostile()).report.nodes.to_csv())))
    assert [row["name"] for row in rows[:2]] == [SCRIPT, f"'{FORMULA}"]
    mixed_row = Records([{"a": -1, "b": "-1", "c": " @x", "d": None}])
    assert mixed_row.to_csv().splitlines() == ["a,b,c,d", "-1,'-1,' @x,"]


@pytest.mark.parametrize("options", [{"skip_nodes": range(5)}, {"backend": "gpu"}], ids=str)
def test_every_view_copes_without_partitions_or_tcm(options, tmp_path):
    report = qc.compile(mixed.sandwich(), **options).report
    views = [report, report.graph(), report.timeline(), report.tcm(), report.roofline()]
    assert all(view._repr_html_() for view in views)
    report.save(tmp_path / "report.html")
    assert "fall" in (tmp_path / "report.html").read_text()


def test_the_critical_path_is_drawn_without_gaps():
    """A task may hold the next up for only the part of its time in which it uses DDR."""
    figure = qc.compile(export_path("minilm_w8a8")).report.timeline().figure
    columns = (renderer.data_source.data for renderer in figure.renderers)
    bars = (bar for own in columns for bar in zip(own["y"], own["length"], strict=True))
    drawn = sum(length for lane, length in bars if lane == "critical path")
    assert drawn == pytest.approx(figure.x_range.end)
