"""Calling package code: handles are live only inside, and every failure names its place."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from qcompiler.errors import Error, PackageError
from qcompiler.passes.qhpi.graph.model import Callback
from qcompiler.passes.qhpi.graph.nodes import ERROR, MULTI_OUTPUT, Node, Value
from qcompiler.qhpi import DEFAULT_PACKAGE

Result = TypeVar("Result")

_BUILDERS = ("early_rewrite", "build_tile", "late_rewrite", "patterns", "conversion")


def call(
    node: Node, stage: str, function: Callable[..., Result], *arguments: Any, owner: str = ""
) -> Result:
    """Call a callback of `node`, or of the op `owner`. An exception keeps its traceback."""
    graph = node.graph
    graph.callback = _callback(owner or node.kind, stage)
    graph.sources = node.sources
    markers = len(graph.errors)
    try:
        return function(*arguments)
    except Exception as error:
        problem = problem_of(error)
        if marker := graph.errors.get(markers + 1):  # It has no shape, which code trips over.
            problem = f"{marker}; then {problem}"
        raise failure(node, stage, problem, owner) from error
    finally:
        graph.callback = None


@lru_cache(maxsize=1 << 10)
def _callback(op: str, stage: str) -> Callback:
    return Callback(op.partition("::")[0], stage, stage in _BUILDERS)


def build(
    node: Node, stage: str, function: Callable[..., Any], *arguments: Any, owner: str = ""
) -> list[Value]:
    """Call a callback that builds a subgraph, and return that subgraph's results."""
    built = call(node, stage, function, node, *arguments, owner=owner)
    if not isinstance(built, (Node, Value)):
        raise failure(node, stage, f"it must return an op or a tensor, not {built!r}", owner)
    root = built if isinstance(built, Node) else built.op
    if root.graph is not node.graph:
        raise failure(node, stage, "it returned an op of another graph", owner)
    if root.kind == ERROR:
        raise failure(node, stage, root.detail, owner)
    if isinstance(built, Value):
        return [built]
    return root.operands if root.kind == MULTI_OUTPUT else root.results


def check_results(node: Node, stage: str, results: Sequence[Value], owner: str = "") -> None:
    given, wanted = ([(r.type, r.shape) for r in side] for side in (results, node.results))
    if given != wanted:
        raise failure(
            node, stage, f"it gave {_describe(given)} in place of {_describe(wanted)}", owner
        )
    check_quantization(node, stage, results, owner)


def check_quantization(node: Node, stage: str, results: Sequence[Value], owner: str = "") -> None:
    """Consumers and the graph's outputs take stored values to mean what the op said they would."""
    if (owner or node.kind).partition("::")[0] != DEFAULT_PACKAGE:
        for new, old in zip(results, node.results, strict=True):
            if new.quant != old.quant and old.type.is_quantized:
                raise failure(node, stage, f"it gave {new.quant} in place of {old.quant}", owner)


def failure(node: Node, stage: str, problem: str, owner: str = "") -> PackageError:
    return placed_error(owner or node.kind, stage, node.sources, problem)


def placed_error(name: str, stage: str, sources: Sequence[int], problem: str) -> PackageError:
    package, _, op = name.partition("::")
    place = f"node {sources[0]}" if sources else "an edge of the graph"
    return PackageError(f"package {package}, op {op}, {stage}, for {place}: {problem}")


def problem_of(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _describe(results: Sequence[tuple[Any, Any]]) -> str:
    return ", ".join(f"{element.name}{list(shape)}" for element, shape in results)
