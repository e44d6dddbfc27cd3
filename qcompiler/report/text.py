"""Plain text for a terminal: aligned tables, with units."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from qcompiler.host import IS_WINDOWS
from qcompiler.report.figures import Figures, SignatureFigures
from qcompiler.runtime.manifest import Obstacle

_TROUBLE = "CPU|inexact|failed|FAILS|WRONG|uncalibrated|accuracy unknown|differing|MISMATCH"
_MOST_NODES = 4


def printable(text: str) -> str:
    """Escape whatever in a model's own text could steer a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def echo(text: object) -> None:
    """Print. On a terminal, each paragraph's first line is bold and words of trouble stand out."""
    shown = str(text)
    is_old_console = IS_WINDOWS and not os.environ.keys() & {"WT_SESSION", "TERM", "TERM_PROGRAM"}
    is_plain = is_old_console or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if sys.stdout.isatty() and not is_plain:
        shown = re.sub(r"(\A|\n\n)(\S.*)", "\\1\x1b[1m\\2\x1b[22m", shown)
        shown = re.sub(rf"\b({_TROUBLE})\b", "\x1b[33m\\1\x1b[39m", shown)
    print(shown)


def duration(milliseconds: float) -> str:
    if milliseconds >= 1:
        return f"{milliseconds:,.2f} ms"
    return f"{milliseconds * 1e3:.{0 if milliseconds >= 0.01 else 1}f} µs"


def size(count: float) -> str:
    for unit, scale in (("GB", 1 << 30), ("MB", 1 << 20), ("KB", 1 << 10)):
        if count >= scale:
            return (
                f"{count / scale:.4g} {unit}"
                if count >= 100 * scale
                else f"{count / scale:.3g} {unit}"
            )
    return f"{count:.0f} B"


def table(rows: Iterable[Sequence[object]], align: str = "", indent: str = "") -> str:
    """`align` has `<` or `>` for each column; those that it leaves out go left."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = align.ljust(len(widths), "<")
    return "\n".join(
        (indent + "  ".join(map("{:{}{}}".format, row, sides, widths))).rstrip() for row in cells
    )


def latency_text(summary: Figures) -> str:
    error = f"accuracy unknown: {summary.latency_caveat}"
    if summary.latency_error:
        error = "typically within {:.0%}, nine times in ten within {:.0%}".format(
            *summary.latency_error
        )
    parts = f", of which a rough {summary.cpu_ms:.3f} ms on the CPU" * summary.latency_is_partial
    return f"{summary.latency_ms:.3f} ms predicted{parts} ({error})"


def input_shapes_text(summary: Figures) -> str:
    shapes = ["x".join(map(str, shape)) or "scalar" for shape in summary.input_shapes.values()]
    more = f" and {len(shapes) - _MOST_NODES} more" if shapes[_MOST_NODES:] else ""
    return ", ".join(shapes[:_MOST_NODES]) + more


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def summary_text(summary: Figures, with_fallbacks: bool = True, with_model: bool = True) -> str:
    """Without `with_model`, leave out what is the same for every signature."""
    title = printable(f"{summary.model} on {summary.target} ({summary.backend.upper()})")
    lines = [title] * with_model
    if summary.obstacles and with_model:
        lines += ["", obstacles_title(summary), *map(printable, _obstacles(summary))]
    if has_several(summary):
        if with_model:
            lines += ["", table(signature_rows(summary), "<>>", "  "), ""]
        lines.append(printable(f"In {signature_title(summary)}:"))
    elif summary.obstacles and with_model:
        lines.append("")
    lines.append(table(_figures(summary), indent="  "))
    if summary.blockers and with_fallbacks:
        lines += ["", "On the CPU, the costliest first:", *map(printable, _blockers(summary))]
    return "\n".join(lines)


def has_several(summary: Figures) -> bool:
    """Tell whether the figures are for one signature among others."""
    return bool(summary.signatures.keys() - {summary.signature})


def signature_title(summary: Figures) -> str:
    return "the main subgraph" if summary.signature is None else f"signature {summary.signature!r}"


def signature_rows(summary: Figures) -> Iterator[Sequence[str]]:
    has_tokens = any(row.tokens_per_second for row in summary.signatures.values())
    yield ("signature", "latency", "delegated", "bound by", *["speed"] * has_tokens)
    for key, row in summary.signatures.items():
        delegated = f"{row.nodes_delegated} of {row.nodes}"
        yield (
            key,
            duration(row.latency_ms),
            delegated,
            bound_text(row),
            *[speed_text(row)] * has_tokens,
        )


def bound_text(row: SignatureFigures) -> str:
    return f"{row.bound} ({row.bound_share:.0%})"


def rate_text(row: SignatureFigures) -> str:
    rate = row.tokens_per_second
    return f"{rate:,.{int(rate < 100)}f} tokens/s" if rate else ""


def speed_text(row: SignatureFigures) -> str:
    if row.first_token_ms is None:
        return rate_text(row)
    return f"{rate_text(row)}; first token in {duration(row.first_token_ms)}, after {row.tokens}"


def obstacles_title(summary: Figures) -> str:
    return f"{summary.stack} FAILS to compile this file. The figures below suppose that it did not."


def obstacles_by_rule(summary: Figures) -> Iterable[list[Obstacle]]:
    return _by_rule(summary.obstacles)


def _by_rule(obstacles: Iterable[Obstacle]) -> Iterable[list[Obstacle]]:
    groups: dict[str, list[Obstacle]] = {}
    for obstacle in obstacles:
        groups.setdefault(obstacle.rule, []).append(obstacle)
    return groups.values()


def abridged(offense: str) -> str:
    """PyTorch's exports name a tensor by the paths of all its modules. The end tells most."""
    return re.sub(r"\('[^']{4,}([^']{48})'\)", r"('...\1')", offense)


def without_names(offense: str) -> str:
    """In a narrow column, a tensor's name would push the reason out of sight."""
    return re.sub(r" \('.*?'\)", "", offense)


def obstacle_text(obstacle: Obstacle) -> str:
    return f"subgraph {obstacle.subgraph}: " * bool(obstacle.subgraph) + abridged(obstacle.offense)


def runtime_text(summary: Figures) -> str:
    return summary.runtime + f", as in {summary.stack}" * bool(summary.stack)


def _obstacles(summary: Figures) -> Iterator[str]:
    for group in obstacles_by_rule(summary):
        yield f"  {group[0].requirement} [{group[0].rule}]"
        yield f"    {group[0].remedy}"
        yield from (f"    {obstacle_text(obstacle)}" for obstacle in group[:_MOST_NODES])
        if rest := group[_MOST_NODES:]:
            yield f"    and {len(rest)} more"


def obstacle_texts(obstacles: Iterable[Obstacle]) -> Iterator[str]:
    return (f"a phone's compile would fail, as {text}" for text in _causes(obstacles))


def miscomputed_texts(miscomputed: Iterable[Obstacle]) -> Iterator[str]:
    return (f"a phone would miscompute it, as {text}" for text in _causes(miscomputed))


def _causes(obstacles: Iterable[Obstacle]) -> Iterator[str]:
    for first, *rest in _by_rule(obstacles):
        place = obstacle_text(first) + f", and {len(rest)} more" * bool(rest)
        yield f"{place} [{first.rule}]. {first.remedy}"


def unmodelled_text(summary: Figures) -> str:
    first, count = summary.unmodelled[0], counted(len(summary.unmodelled), "delegated node")
    return f"{count}, run and timed here on the CPU (node {first.node}: {abridged(first.offense)})"


def package_texts(summary: Figures) -> Iterator[str]:
    for op, nodes in summary.package_nodes.items():
        listed = ", ".join(map(str, nodes[:_MOST_NODES])) + ", ..." * (len(nodes) > _MOST_NODES)
        yield f"{op} takes {counted(len(nodes), 'node')} ({listed}); a stock phone lacks it"


def _figures(s: Figures) -> Iterator[tuple[str, str]]:
    yield "runtime", runtime_text(s)
    if s.input_shapes:
        yield "inputs", input_shapes_text(s)
    partitions = counted(s.partitions, "partition")
    yield "delegated", f"{s.nodes_delegated} of {counted(s.nodes, 'node')}, in {partitions}"
    if s.unmodelled:
        yield "unmodelled", unmodelled_text(s)
    yield from (("op package", text) for text in package_texts(s))
    yield "latency", latency_text(s)
    if not has_several(s):
        speeds = (row for row in s.signatures.values() if row.tokens_per_second)
        yield from (("speed", f"{speed_text(row)}, bound by {bound_text(row)}") for row in speeds)
    if s.cycles:
        bounds = f"lower bound {s.lower_bound_cycles:,}, roofline {s.roofline_cycles:,}"
        yield "cycles", f"{s.cycles:,} ({bounds})"
        yield "DDR", f"{size(s.ddr_read_bytes)} read, {size(s.ddr_write_bytes)} written"
    if s.cycles and s.tcm_size_bytes:
        moved = f"{size(s.spill_bytes)} out and {size(s.fill_bytes)} back"
        yield "TCM", f"{size(s.tcm_peak_bytes)} at the peak, of {size(s.tcm_size_bytes)}"
        yield (
            "spills",
            f"{moved}, through {size(s.spill_buffer_bytes)}" if s.spill_bytes else "none",
        )
    for output in s.inexact_outputs[:4]:
        yield "inexact", f"output {output.name!r} may differ from LiteRT's ({output.reason})"
    if more := len(s.inexact_outputs[4:]):
        yield "inexact", f"so may {counted(more, 'more output')}"
    for reason, nodes in s.widened.items():
        yield "widened", f"in {counted(len(nodes), 'node')}, {reason}"
    yield from (("WRONG", text) for text in miscomputed_texts(s.miscomputed))
    for key, count in s.other_fallbacks.items():
        yield "elsewhere", f"signature {key!r} has {counted(count, 'node')} on the CPU"


def _blockers(summary: Figures) -> Iterator[str]:
    fallbacks = {fallback.node: fallback for fallback in summary.fallbacks}
    for blocker in summary.blockers:
        nodes = counted(len(blocker.nodes), "node")
        yield f"  {blocker.op}: {nodes}, {blocker.share:.1%} of the operations [{blocker.rule}]"
        first = fallbacks[blocker.nodes[0]]
        yield f"    {first.requirement} {first.remedy}"
        for node in blocker.nodes[:_MOST_NODES]:
            yield f"    node {node}: {abridged(fallbacks[node].offense)}"
        if rest := blocker.nodes[_MOST_NODES:]:
            yield f"    and {len(rest)} more"
