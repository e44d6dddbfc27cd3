"""What the op packages of a compile took, and what they did not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from qcompiler.qhpi import DEFAULT_PACKAGE, OpPackage
from qcompiler.runtime.manifest import Graph, Manifest
from qcompiler.runtime.program import DECLINED_STAGE, PACKAGE_STAGE, Launch


def package_nodes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Return the nodes that rest on each op of a package: by a claim, a pattern or a kernel."""
    found: dict[str, set[int]] = defaultdict(set)
    for program in (partition.program for partition in graph.partitions):
        for note in program.notes:
            if note.stage == PACKAGE_STAGE:
                found[note.text].add(note.node)
        for task in program.tasks:
            if isinstance(task, Launch) and not task.op.startswith(f"{DEFAULT_PACKAGE}::"):
                found[task.op].update(task.nodes)
    return {op: tuple(sorted(nodes)) for op, nodes in sorted(found.items())}


def idle_packages(named: Iterable[OpPackage], manifest: Manifest) -> Iterator[str]:
    """Say of each package that took no node why it did not."""
    used = {op.partition("::")[0] for graph in manifest.graphs for op in package_nodes(graph)}
    for package in named:
        if package.name not in used and (reasons := [*dict.fromkeys(_reasons(package, manifest))]):
            yield f"the op package {package.name!r} took no node: {'; '.join(reasons)}"


def _reasons(package: OpPackage, manifest: Manifest) -> Iterator[str]:
    nodes = [node for graph in manifest.graphs for node in graph.nodes]
    ops = {node.op for node in nodes}
    notes = (note for g in manifest.graphs for p in g.partitions for note in p.program.notes)
    declined = [(note.node, note.text) for note in notes if note.stage == DECLINED_STAGE]
    declined += [(node.index, node.refusal.offense) for node in nodes if node.refusal]
    for name, info in package.ops.items():
        own = [(node, text) for node, text in declined if name in text]
        own += [
            (n.index, n.refusal.offense) for n in nodes if n.op in info.claimed_ops and n.refusal
        ]
        if own:
            yield f"at node {own[0][0]}, {own[0][1]}"
        elif info.claimed_ops:
            near = get_close_matches(info.claimed_ops[0], ops - {*info.claimed_ops}, 1, cutoff=0.75)
            hint = f", though it has {near[0]}" if near else ""
            yield f"the model has no {' or '.join(info.claimed_ops)} for the NPU{hint}"
        if info.patterns:
            yield f"the patterns of {name} match nothing"
