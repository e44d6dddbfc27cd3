"""`sweep`, and the command of that name."""

import csv
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from xdsl.passes import ModulePass

import qcompiler as qc
from qcompiler.cli.main import main
from tests.support.reports import EXAMPLE


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def test_each_combination_is_a_row_and_so_is_a_failure(threads, capsys):
    over = {"target": ["sm8450", "sm0"], "hvx_threads": [1, 2]}
    rows = qc.sweep([EXAMPLE, "absent.tflite"], over, executor=threads, progress=True, vtcm_mb=1)
    assert [(row["target"], row["hvx_threads"]) for row in rows[:3]] == [
        ("sm8450", 1),
        ("sm8450", 2),
        ("sm0", 1),
    ]
    summary = qc.compile(EXAMPLE, target="sm8450", hvx_threads=2, vtcm_mb=1).summary
    assert (rows[1]["cycles"], rows[1]["tcm_size_bytes"]) == (summary.cycles, 1 << 20)
    assert [row["error"] is None for row in rows] == [True] * 2 + [False] * 6
    assert "no target is called 'sm0'" in rows[2]["error"]
    assert "No such file" in rows[4]["error"]
    assert all(row.keys() == rows[0].keys() for row in rows)
    assert "/8" in capsys.readouterr().err


def test_a_second_sweep_comes_from_the_cache(threads, tmp_path):
    first, second = (
        qc.sweep(EXAMPLE, {"vtcm_mb": sizes}, executor=threads, cache_dir=tmp_path)
        for sizes in ([1], [1, 2])
    )
    assert [row["cached"] for row in first + second] == [False, True, False]
    assert second[0]["cycles"] == first[0]["cycles"]


def test_a_process_that_dies_costs_one_row():
    class Die(ModulePass):
        name = "die"

        def apply(self, ctx, op):
            os._exit(1)

    rows = qc.sweep(EXAMPLE, {"passes": [{"import": [Die()]}, None]}, workers=1)
    assert "its process died" in rows[0]["error"]
    assert rows[1]["cycles"] == qc.compile(EXAMPLE).summary.cycles


@pytest.mark.parametrize(
    ("over", "options", "message"),
    [
        ({"vtcm": [1]}, {}, "no option 'vtcm'"),
        ({"target": "sm8650"}, {}, "give a list"),
        ({"vtcm_mb": [1]}, {"vtcm_mb": 2}, "both swept and fixed"),
        ({}, {"workers": 0}, "workers is 0"),
    ],
)
def test_a_mistake_is_refused_before_any_work(over, options, message):
    with pytest.raises(qc.OptionError, match=message):
        qc.sweep(EXAMPLE, over, **options)


def test_the_command_prints_and_saves(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "=1+1.tflite")
    arguments = ["=1+1.tflite", "--vtcm-mb", "0.5,-1", "--vary", "fold-relu", "-j", "1"]
    assert main(["sweep", *arguments, "--csv", "-o", "rows.json"]) == 0
    out, err = capsys.readouterr()
    printed, saved = (
        list(csv.DictReader(io.StringIO(out))),
        json.loads((tmp_path / "rows.json").read_text()),
    )
    assert (printed[0]["model"], saved[0]["model"]) == ("'=1+1.tflite", "=1+1.tflite")
    assert [row["fold_relu"] for row in saved] == [False, True] * 2
    assert "2 compiles of 4 failed: vtcm_mb is -1.0" in err
    assert main(["sweep", "=1+1.tflite", "-o", "rows.txt"]) == 1
    assert "end it in .csv or .json" in capsys.readouterr().err


def test_the_command_uses_a_dask_cluster(capsys):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    local |= {"worker_dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local) as cluster:
        address = cluster.scheduler_address
        assert main(["sweep", str(EXAMPLE), "--hvx-threads", "1,2", "--scheduler", address]) == 0
        assert cluster.workers[0].state.executed_count == 2
    heading, *rows = capsys.readouterr().out.splitlines()
    assert (heading.split()[:3], len(rows)) == (["model", "HVX", "threads"], 2)
