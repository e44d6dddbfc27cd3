"""Optimizes each real file that Qualcomm's compiler splits or refuses, and asks it again.

    python benchmarks/optimize.py --peer 'PEER_VENV/bin/python ../shared/peers/verdicts.py'

The peer is any command that takes `MODEL --json`, and prints an object with "compile_ok",
"partitions", "cpu" and "subgraphs". A file is whole if it compiles, and no subgraph has more
than one partition or two CPU nodes. Times are this process's CPU time, without the proof, over
that of the slower compile of the two files.
"""

import argparse
import csv
import hashlib
import json
import shlex
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import qcompiler as qc
from qcompiler.report.text import duration, size
from qcompiler.tflite.reader import read_model

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import shared

DRIVER = import_module("qcompiler.optimizing.optimize")
_OF_STATE = {"WHILE", "VAR_HANDLE"}


def split_files(names: list[str]) -> list[Path]:
    rows = csv.DictReader((shared.SHARED / "peers" / "verdicts.csv").read_text().splitlines())
    find = {"models": shared.model_path, "exports": shared.export_path}
    return [
        find[row["folder"]](row["model"])
        for row in rows
        if row["folder"] in find and (row["cpu_nodes"] or row["compiles"] != "yes")
        if any(name in row["model"] for name in names)
    ]


def has_state(path: Path) -> bool:
    main = read_model(path).subgraphs[0]
    return any(t.is_variable for t in main.tensors) or any(n.op in _OF_STATE for n in main.nodes)


def peers_verdict(model: bytes, arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        answer = (arguments.cache or Path(scratch)) / f"{hashlib.sha256(model).hexdigest()}.json"
        if not answer.exists():
            (path := Path(scratch) / "optimized.tflite").write_bytes(model)
            command = [*shlex.split(arguments.peer), path, "--json", "--timeout", "3600"]
            answer.parent.mkdir(parents=True, exist_ok=True)
            answer.write_bytes(subprocess.check_output(command))
        return json.loads(answer.read_text())


def timed(function: Any, *args: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*args, **keywords), time.process_time() - start


def compile_seconds(file: tuple[Any, Any]) -> float:
    return timed(lambda: qc.compile(file[0], input_shapes=file[1]).summary)[1]


def measure(path: Path, allow: str, arguments: argparse.Namespace) -> dict[str, Any]:
    proving, prove = [], DRIVER._prove

    def timed_proof(*args: Any) -> Any:
        start = time.process_time()
        try:
            return prove(*args)
        finally:
            proving.append(time.process_time() - start)

    shapes = shared.input_shapes(path)
    with patch.object(DRIVER, "_prove", timed_proof):
        result, seconds = timed(qc.optimize, path, allow=allow, input_shapes=shapes)
    verdict, sides = peers_verdict(result.model, arguments), result.signatures.values()
    files = [(path, shapes), (result.model, None)]
    parts = verdict["subgraphs"].values()
    return {
        "model": path.stem,
        "allow": allow,
        "is_whole": verdict["compile_ok"] and all(n <= 1 and of - on <= 2 for on, of, n in parts),
        "peer": f"{verdict['partitions']}, {len(verdict['cpu'])}"
        if verdict["compile_ok"]
        else "fails",
        "partitions": "fails" if result.before.obstacles else result.before.partitions,
        "latency": " to ".join(duration(own.latency_ms) for own in (result.before, result.after)),
        "size": f"{size(result.size_before)} to {size(result.size_after)}",
        "snr_db": f"{result.proof.snr_db:.0f}" if result.proof else "",
        "is_worse": any(
            new.partitions > old.partitions or new.latency_ms > old.latency_ms for old, new in sides
        ),
        "is_settled": not qc.optimize(result.model, allow=allow).changes,
        "compiles": (seconds - sum(proving)) / max(map(compile_seconds, files)),
        "uses": sorted({change.allow for change in result.changes} - {None}),
        "left_out": [f"{change.name}: {change.reason}" for change in result.left_out],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[""], help="parts of the files' names")
    parser.add_argument("--peer", required=True, help="the command that asks Qualcomm's compiler")
    parser.add_argument("--cache", type=Path, help="a folder for the answers of one peer version")
    arguments = parser.parse_args()

    qc.optimize(shared.ROOT / "examples" / "shapes_int4.tflite")  # It pays for the imports.
    groups: dict[str, list[dict[str, Any]]] = {}
    for path in split_files(arguments.names):
        allow = "rounding,interface" if has_state(path) else "rounding"
        rows = [measure(path, allow, arguments)]
        if allow == "rounding":  # With no change that needs it, the defaults give the same file.
            rows.append(
                measure(path, "", arguments) if rows[0]["uses"] else rows[0] | {"allow": ""}
            )
        for row in rows:
            groups.setdefault(row["allow"], []).append(row)
            print(json.dumps(row), flush=True)
    print("\n| Allowed | Files | Whole | Worse | Changed again | Compiles: median, most |")
    print("|---|--:|--:|--:|--:|--:|")
    for allow, rows in sorted(groups.items()):
        whole, worse, settled = (
            sum(row[f"is_{k}"] for row in rows) for k in ("whole", "worse", "settled")
        )
        times = [row["compiles"] for row in rows]
        counts = f"{len(rows)} | {whole} | {worse} | {len(rows) - settled}"
        print(f"| {allow or 'nothing'} | {counts} | {median(times):.1f}, {max(times):.1f} |")


if __name__ == "__main__":
    main()
