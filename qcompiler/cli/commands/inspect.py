"""`qcompiler inspect`."""

import argparse
import codecs
import contextlib
import json
from collections.abc import Iterator

import msgspec

from qcompiler.errors import OptionError
from qcompiler.files import user_path
from qcompiler.report.summary import summarize
from qcompiler.report.text import echo, printable, table
from qcompiler.running.tensors import spec_of
from qcompiler.runtime.blob import read_blob
from qcompiler.runtime.manifest import Graph, Manifest, find_signature
from qcompiler.runtime.profile import Profile, read_profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a context blob, or a profile")
    parser.add_argument("--node", type=int, metavar="N", help="tell what became of one node")
    parser.add_argument("--signature", metavar="KEY", help="by default, the main subgraph")
    parser.add_argument("--json", action="store_true", help="print the summary alone, as JSON")


def run(arguments: argparse.Namespace) -> None:
    if profile := _profile_in(arguments.file):
        from qcompiler.report.profile import profile_text

        as_json = json.dumps(msgspec.to_builtins(profile), indent=2)
        print(as_json if arguments.json else profile_text(profile, arguments.node))
        return
    if arguments.json and arguments.node is not None:
        raise OptionError("--json prints the summary alone: drop it, or --node")
    manifest = read_blob(arguments.file).manifest
    graph, _ = find_signature(manifest, arguments.signature)
    if arguments.node is not None:
        echo(_story(graph, arguments.node))
    elif arguments.json:
        print(json.dumps(summarize(manifest, arguments.signature).to_dict(), indent=2))
    else:
        summary = summarize(manifest, arguments.signature)
        echo(f"{summary}\n\n{table(_contents(manifest, graph), indent='  ')}")


def _profile_in(name: str) -> Profile | None:
    """A profile is JSON. Whatever else is wrong with a file, `read_blob` has words for."""
    with contextlib.suppress(OSError, ValueError):
        if user_path(name).is_file():
            with user_path(name).open("rb") as file:
                if file.peek().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
                    return read_profile(file.read())
    return None


def _contents(manifest: Manifest, graph: Graph) -> Iterator[tuple[str, str]]:
    for role, indices in (("input", graph.inputs), ("output", graph.outputs)):
        for spec in (spec_of(graph.tensors[index]) for index in indices):
            scaled = (
                ", scale {:.6g}, zero point {}".format(*spec.quantization)
                if spec.quantization
                else ""
            )
            yield role, f"{spec.name!r}: {spec}{scaled}"
    for entry in manifest.signatures:
        yield "signature", f"{entry.key}({', '.join(entry.inputs)}) -> {', '.join(entry.outputs)}"
    for name, version in manifest.packages.items():
        yield "op package", f"{name}, version {version}"
    level = manifest.options.get("optimization")
    yield "compiler", f"qcompiler {manifest.compiler}, at the level {level}"


def _story(graph: Graph, index: int) -> str:
    if not 0 <= index < len(graph.nodes):
        raise OptionError(f"there is no node {index}: the model has {len(graph.nodes)}")
    node = graph.nodes[index]
    rows: list[tuple[str, str]] = []
    if refusal := node.refusal:
        rows = [
            (refusal.rule, text) for text in (refusal.requirement, refusal.offense, refusal.remedy)
        ]
    elif node.partition is not None:
        notes = graph.partitions[node.partition].program.notes
        rows = [(note.stage, note.text) for note in notes if note.node == index]
    place = "on the CPU" if node.partition is None else f"in partition {node.partition}"
    if refusal and not refusal.is_real:
        place = "on the NPU, where qcompiler cannot model it"
    title = printable(f"node {index}, {node.op} {node.name!r}, {place}")
    return f"{title}\n{table(rows, indent='  ')}"
