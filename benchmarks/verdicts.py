"""Holds the litert runtime's rules against Qualcomm's validator, on random single ops.

    python benchmarks/verdicts.py --peer 'PEER_VENV/bin/python ../shared/peers/verdicts.py'

The peer is any command that takes `MODEL --soc NAME --no-compile --json`, and prints an object
whose "cpu" lists the nodes that stay on the CPU, or is null if it refused the whole model.
"""

import argparse
import hashlib
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from qcompiler.passes.tfl.plugin.forms import kind_of, op_of
from qcompiler.passes.tfl.plugin.verdict import plugin_verdict
from qcompiler.targets import load_target
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.records import Node

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.single_ops import OPS, side_by_side

TARGETS = ["qcs6490", "sm8450", "sm8650", "sm8850"]
"""Of v68, v69, v75 and v81. The first has no fp16."""
_SOC_NAMES = {"qcs6490": "QCM6490", "sa8295p": "SA8295"}
_NODES_IN_A_MODEL = 250


def peers_cpu_nodes(model: bytes, target: str, arguments: argparse.Namespace) -> list[int] | None:
    soc = _SOC_NAMES.get(target, target.upper())
    key = hashlib.sha256(model + f"{soc} {arguments.peer}".encode()).hexdigest()
    with tempfile.TemporaryDirectory() as scratch:
        answer = (arguments.cache or Path(scratch)) / f"{key}.json"
        if not answer.exists():
            (path := Path(scratch) / "ops.tflite").write_bytes(model)
            command = [*shlex.split(arguments.peer), path, "--soc", soc, "--no-compile", "--json"]
            answer.parent.mkdir(parents=True, exist_ok=True)
            answer.write_bytes(subprocess.check_output(command))
        return json.loads(answer.read_text())["cpu"]


def verdicts(
    seeds: range, target: str, arguments: argparse.Namespace
) -> Iterator[tuple[int, Node, str, str]]:
    """Yield each seed's node, our rule against it if any, and the peer's verdict."""
    model = side_by_side(seeds, arguments.ops)
    on_cpu = peers_cpu_nodes(model, target, arguments)
    if on_cpu is None and len(seeds) > 1:  # One node can crash the peer: find it.
        for half in (seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]):
            yield from verdicts(half, target, arguments)
        return
    records = read_model(model)
    refusals = plugin_verdict(records, load_target(target).machine).subgraphs[0].refusals
    for seed, node in zip(seeds, records.subgraphs[0].nodes, strict=True):
        theirs = "crash" if on_cpu is None else "CPU" if node.index in on_cpu else "NPU"
        yield seed, node, refusals[node.index].rule if node.index in refusals else "", theirs


def described(node: Node) -> str:
    sides = (
        " ".join(f"{kind_of(t)}{list(t.shape)}{'=' * t.is_constant}" for t in side)
        for side in (node.present_inputs, node.outputs)
    )
    return f"{op_of(node)} {' -> '.join(sides)} {dict(node.options) or ''}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", required=True, help="the command that asks the validator")
    parser.add_argument("--count", type=int, default=5000, help="shared among the targets")
    parser.add_argument("--seed", type=int, default=0, help="the first; each op takes one")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--ops", nargs="+", default=OPS, choices=sorted({*OPS}), metavar="OP")
    parser.add_argument("--cache", type=Path, help="a folder for the answers of one peer version")
    arguments = parser.parse_args()

    share, rows, whole = arguments.count // len(arguments.targets), [], Counter[str]()
    for position, target in enumerate(arguments.targets):
        seeds, tally = range(arguments.seed + position * share, 2**62)[:share], Counter[str]()
        for start in range(0, share, _NODES_IN_A_MODEL):
            batch = seeds[start : start + _NODES_IN_A_MODEL]
            for seed, node, rule, theirs in verdicts(batch, target, arguments):
                agrees = theirs == ("CPU" if rule else "NPU")
                tally.update(ops=1, taken=theirs == "NPU", agreed=agrees)
                if not agrees:
                    print(
                        f"{target}, seed {seed}: {theirs}, not {rule or 'NPU'}: {described(node)}"
                    )
        rows.append((f"{target} ({load_target(target).architecture})", tally))
        whole += tally
    print("\n| Target | Ops | The validator takes | Verdicts that agree |\n|---|--:|--:|--:|")
    for name, tally in [*rows, ("All", whole)]:
        agreed = f"{tally['agreed']:,} ({tally['agreed'] / tally['ops']:.2%})"
        print(f"| {name} | {tally['ops']:,} | {tally['taken']:,} | {agreed} |")
    return whole["agreed"] < 0.99 * whole["ops"]


if __name__ == "__main__":
    sys.exit(main())
