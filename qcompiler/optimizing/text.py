"""An optimization as text for a terminal."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from qcompiler.optimizing.edges import Edge
from qcompiler.optimizing.proof import MIN_SNR_DB, Proof
from qcompiler.report.figures import Figures
from qcompiler.report.text import (
    counted,
    duration,
    miscomputed_texts,
    printable,
    rate_text,
    runtime_text,
    size,
    table,
)

if TYPE_CHECKING:
    from qcompiler.optimizing.result import Change, Optimization

_MOST_LISTED = 3


def optimization_text(result: Optimization) -> str:
    after = result.after
    parts = [[f"{after.model} for {after.target} ({runtime_text(after)})"]]
    if result.changes:
        parts += [["Changes", *map(_change, result.changes)]]
    else:
        is_whole = not (result.advice or after.miscomputed)
        parts += [
            ["Nothing to change" + ": the NPU takes all of it." * is_whole + "." * (not is_whole)]
        ]
    if result.edges:
        parts += [
            ["Change your app", *(_edge(own, len(result.signatures)) for own in result.edges)]
        ]
    if result.left_out:
        parts += [["Left out", *(line for own in result.left_out for line in _left_out(own))]]
    blocks = ["\n".join(map(printable, lines)) for lines in parts]
    blocks.append(table(_figures(result), "<>>", "  "))
    parts = [[*_proof(result.proof)], [*_offers(result)], [*_advice(result)]]
    parts += [[f"Still WRONG: {text}" for text in miscomputed_texts(after.miscomputed)]]
    return "\n\n".join(blocks + ["\n".join(map(printable, lines)) for lines in parts if lines])


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:_MOST_LISTED])) + ", ..." * (len(items) > _MOST_LISTED)


def _change(change: Change) -> str:
    count = sum(map(len, change.nodes.values()))
    place = f"{_listed(change.ops)}, {counted(count, 'node')}: " * bool(count)
    return f"  {place}{change.summary} [{', '.join(filter(None, (change.name, change.allow)))}]"


def _edge(edge: Edge, signatures: int) -> str:
    prefix = f"{edge.signature or 'main'}: " * (signatures > 1)
    change = f"was {edge.before}, is" if edge.before else "is new:"
    change = "is still" if edge.before == edge.after else change
    note = f", {edge.note}" * bool(edge.note)
    return f"  {prefix}{edge.side} {edge.position} {edge.name!r} {change} {edge.after}{note}"


def _left_out(change: Change) -> Iterator[str]:
    yield _change(change)
    yield f"    {change.reason}"


def _column(summary: Figures) -> list[str]:
    latency = "fails" if summary.obstacles else duration(summary.latency_ms)
    return [str(summary.partitions), f"{len(summary.fallbacks)} of {summary.nodes}", latency]


def _figures(result: Optimization) -> Iterator[Sequence[str]]:
    count = 1 + bool(result.changes)
    yield from [("", "before", "after")] * bool(result.changes)
    verdicts = ["FAILS" if own.obstacles else "yes" for own in (result.before, result.after)]
    if "FAILS" in verdicts:
        yield "compiles", *verdicts[:count]
    for key, sides in result.signatures.items():
        prefix = f"{key or 'main'}: " * (len(result.signatures) > 1)
        names = (prefix + name for name in ("partitions", "nodes on the CPU", "predicted latency"))
        yield from zip(names, *map(_column, sides[:count]), strict=True)
        rows = [own.signatures.get(key or "") for own in sides[:count]]
        if all(rates := [row and rate_text(row) for row in rows]):
            yield f"{prefix}speed", *map(str, rates)
    yield "size", *map(size, (result.size_before, result.size_after)[:count])


def _proof(proof: Proof | None) -> Iterator[str]:
    if proof is None:
        return
    is_same = proof.snr_db == math.inf
    outcome = "are identical" if is_same else f"agree to {proof.snr_db:.0f} dB"
    compared = f"{counted(proof.tensors, 'tensor')} in {counted(proof.samples, 'run')}"
    yield f"Proof: LiteRT's outputs for the two files {outcome} ({compared} compared)."
    if proof.snr_db < MIN_SNR_DB:
        yield "  The roundings add up: check the accuracy on your data, with `qcompiler evaluate`."
    if proof.unproven:
        yield f"  LiteRT lacks {', '.join(sorted(proof.unproven))}: its results were made up."


def _offers(result: Optimization) -> Iterator[str]:
    for offer in result.offers:
        after = offer.after
        figures = [counted(after.partitions, "partition")]
        figures += [f"{counted(len(after.fallbacks), 'node')} on the CPU"]
        figures += ["a compile that still fails" if after.obstacles else duration(after.latency_ms)]
        yield f"--allow {offer.allow} would give {', '.join(figures)} and {size(offer.size)}:"
        yield from map(_change, offer.changes)


def _advice(result: Optimization) -> Iterator[str]:
    advice = result.advice
    yield from ["To change in the source model"] * bool(advice)
    for own, following in zip(advice, [*advice[1:], None], strict=False):
        prefix = f"{own.signature}: " * bool(own.signature and len(result.signatures) > 1)
        offense = re.sub(r" \('.{60,}?'\)", "", own.offense)  # Exporters' names run to pages.
        nodes = f"{prefix}{own.op}, node{'s' * (len(own.nodes) > 1)} {_listed(own.nodes)}"
        yield f"  {nodes if own.nodes else 'The compile FAILS'}: {offense} [{own.rule}]"
        if not following or following.text != own.text:
            yield f"    {own.text}"
