"""From a model's sums and its compile to its row of the table, and its layers' rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from qcompiler.evaluating.measures import Sums, wilson_interval
from qcompiler.evaluating.models import Subject
from qcompiler.report.figures import Figures
from qcompiler.report.text import miscomputed_texts, obstacles_by_rule
from qcompiler.tflite.reader import ModelSource, map_model

Row = dict[str, Any]

KEYS = (
    *("model", "quality", "is_best", "samples", "snr_db", "cosine", "top1_agreement"),
    *("accuracy", "accuracy_low", "accuracy_high", "metric"),
    *("latency_ms", "size_bytes", "partitions", "cpu_nodes", "obstacles"),
    *("first_bad_node", "first_bad_op", "error"),
)
SCORES = ("metric", "accuracy", "top1_agreement", "snr_db")
"""What a variant's score is: the first that there is."""
BAD_LAYER_DB = 10.0
"""Below this, the error has a third of the tensor's own size."""
_GOOD_DB, _RUINED_DB = 20.0, 3.0
_GOOD_AGREEMENT, _RUINED_AGREEMENT = 0.9, 0.5


def cost_figures(source: ModelSource, summary: Figures) -> Row:
    return {
        "latency_ms": summary.latency_ms,
        "size_bytes": len(map_model(source)),
        "partitions": summary.partitions,
        "cpu_nodes": summary.nodes - summary.nodes_delegated,
        "obstacles": len(summary.obstacles) + len(summary.miscomputed),
    }


def obstacle_remarks(name: str, summary: Figures) -> list[str]:
    return [
        f"{name} FAILS to compile for the phone [{first.rule}]. {first.remedy}"
        for first, *_ in obstacles_by_rule(summary)
    ] + [f"In {name}, {text}" for text in miscomputed_texts(summary.miscomputed)]


def accuracy_figures(sums: Sums, reference: Subject) -> Row:
    """Signal to noise and cosine are the worst output's. Indices count only if all are such."""
    specs = list(map(reference.spec, reference.graph.outputs))
    real = [at for at, spec in enumerate(specs) if spec.quantization or spec.dtype.kind == "f"]
    keys = [("output", at) for at in real or range(len(specs))]
    row: Row = {
        "snr_db": min((x for key in keys if (x := sums.snr_db(key)) is not None), default=None),
        "cosine": min(
            (x for key in keys if (x := sums.mean(("cosine", key))) is not None), default=None
        ),
        **{key: sums.mean(key) for key in ("top1_agreement", "accuracy", "metric")},
    }
    if row["accuracy"] is not None:
        interval = wilson_interval(row["accuracy"], sums["count", "accuracy"])
        row["accuracy_low"], row["accuracy_high"] = interval
    return row | {"quality": _quality(row["snr_db"], row["top1_agreement"])}


def _quality(snr_db: float | None, agreement: float | None) -> str | None:
    if snr_db is None:
        return None
    if snr_db >= BAD_LAYER_DB:
        is_good = snr_db >= _GOOD_DB or (agreement or 0) >= _GOOD_AGREEMENT
        return "good" if is_good else "degraded"
    is_ruined = snr_db < _RUINED_DB if agreement is None else agreement < _RUINED_AGREEMENT
    return "ruined" if is_ruined else "degraded"


def layer_rows(sums: Sums, variant: Subject, reference: Subject) -> Iterator[Row]:
    producers = {index: node.index for node in reference.graph.nodes for index in node.outputs}
    for node in variant.graph.nodes:
        for index in node.outputs:
            if (snr_db := sums.snr_db(("layer", index))) is not None:
                yield {
                    "model": variant.name,
                    "node": node.index,
                    "op": node.op,
                    "type": variant.graph.tensors[index].type.lower(),
                    "reference_node": producers.get(variant.pairs[index]),
                    "snr_db": snr_db,
                    "isolated_snr_db": sums.snr_db(("isolated", index)),
                    "tensor": variant.graph.tensors[index].name,
                }


def first_bad(layers: Sequence[Row], quality: str | None) -> Row:
    """Return where a poor variant breaks or, failing that, where it stops being good."""
    limits = () if quality == "good" else (BAD_LAYER_DB, _GOOD_DB)
    found = next((layer for db in limits for layer in layers if layer["snr_db"] < db), None)
    return {"first_bad_node": found["node"], "first_bad_op": found["op"]} if found else {}


def ranked_by(rows: Sequence[Row]) -> str:
    return next((key for key in SCORES if rows[0][key] is not None), SCORES[-1])


def mark_best(rows: Sequence[Row]) -> None:
    """Mark the fastest variant of the best quality. One that works on a phone comes first."""
    key = ranked_by(rows)

    def cost(row: Row) -> tuple[float, ...]:
        score = -math.inf if row[key] is None or math.isnan(row[key]) else row[key]
        faults = row["quality"] != "good", bool(row["obstacles"])
        return *faults, row["latency_ms"], row["cpu_nodes"], -score, row["size_bytes"]

    usable = (row for row in rows[1:] if not row["error"] and row["quality"] != "ruined")
    best = min(usable, key=cost, default=None)
    for row in rows[1:]:
        row["is_best"] = row is best


def best_text(best: Row, rows: Sequence[Row]) -> str:
    """Say on what `mark_best` chose, and what speaks against its choice."""
    rivals = [row for row in rows[1:] if row["quality"] == best["quality"]]
    quality = f"{best['quality']} " if best["quality"] else ""
    choice = f"has the least predicted latency of the {quality}variants"
    if not best["obstacles"] and any(row["obstacles"] for row in rivals):
        choice += " that work on a phone as they are"
    doubts = {
        "No variant is good.": best["quality"] == "degraded",
        "It needs the remedy above before it goes to a phone.": best["obstacles"],
        "It is no faster than the reference.": not rows[0]["obstacles"]
        and best["latency_ms"] >= rows[0]["latency_ms"],
    }
    return " ".join([f"Best: {best['model']}, which {choice}.", *filter(doubts.get, doubts)])
