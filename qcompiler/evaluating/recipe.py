"""A choice of bits for each layer, in ai-edge-quantizer's JSON, and what is predicted of it."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from qcompiler.files import AnyPath, check_outputs, save
from qcompiler.kinds import JSON
from qcompiler.report.markup import card, tag
from qcompiler.report.records import Records, cell_text, heading
from qcompiler.report.summary import Summary
from qcompiler.report.text import counted, latency_text, obstacles_by_rule, printable, size, table
from qcompiler.tflite.records import Subgraph

_MOST_SCOPE_LETTERS = 10_000
"""The quantizer cuts longer scopes."""
_FLOAT16_WEIGHTS: dict[str, Any] = {
    "algorithm_key": "float_casting",
    "op_config": {
        "weight_tensor_config": {"num_bits": 16, "dtype": "FLOAT"},
        "compute_precision": "FLOAT",
        "explicit_dequantize": True,
    },
}
_MOST_SHOWN = 10
_NO_SIGNATURE = "ai-edge-quantizer calibrates through a signature: export the model with one"
_NO_FASTER = ", so at this goal quantizing saves size and no time"


@dataclass(frozen=True)
class Recipe:
    """What `find_recipe` returns. `save` writes the file that ai-edge-quantizer takes."""

    rules: list[dict[str, Any]] = field(repr=False)
    layers: Records = field(repr=False)
    """The float model's layers, those whose 8-bit form adds the most error first."""
    goal: Mapping[str, float]
    reached: Mapping[str, float]
    """By the `preview`, on the samples."""
    samples: int
    integer_share: float
    """Of the multiply-accumulates."""
    summary: Summary = field(repr=False)
    """Of the `preview`, with its predicted latency."""
    float_latency_ms: float
    preview: bytes = field(repr=False)
    """The model quantized here, by the quantizer's rules."""
    has_signature: bool
    source: str | None

    @property
    def is_met(self) -> bool:
        return all(self.reached[name] >= least for name, least in self.goal.items())

    def save(self, path: AnyPath) -> None:
        check_outputs([(path, JSON)], filter(None, [self.source]))
        save(path, JSON, [json.dumps(self.rules, indent=2).encode(), b"\n"])

    def to_dict(self) -> dict[str, Any]:
        own = ("goal", "reached", "is_met", "samples", "integer_share", "float_latency_ms")
        figures = {name: getattr(self.summary, name) for name in ("latency_ms", "partitions")}
        return {name: getattr(self, name) for name in own} | figures | {"layers": self.layers}

    def __str__(self) -> str:
        worst = Records(self.layers[:_MOST_SHOWN], LAYER_COLUMNS)
        lines = (printable(self._title()), table(self._figures(), indent="  "), "", _RANKING)
        return "\n".join((*lines, str(worst)))

    def _repr_html_(self) -> str:
        return card(self._html())

    def _html(self) -> object:
        figures = (tag("p", tag("b", name), " ", text) for name, text in self._figures())
        return tag("h3", self._title()), figures, tag("p.hint", _RANKING), self.layers._html()

    def _title(self) -> str:
        kinds = [layer["type"] for layer in self.layers]
        kept = f"{kinds.count('int16')} in 16 bits and {kinds.count('float')} in float"
        return f"A recipe for {self.summary.model}: of {counted(len(kinds), 'layer')}, {kept}"

    def _figures(self) -> list[tuple[str, str]]:
        summary = self.summary
        goals = ", ".join(
            f"{heading(key)} {cell_text(key, self.reached[key])} (needs {cell_text(key, least)})"
            for key, least in self.goal.items()
        )
        outcome = "met" if self.is_met else "MISSED, even in fp16 throughout"
        is_slower = summary.latency_ms >= self.float_latency_ms
        on_cpu = counted(summary.nodes - summary.nodes_delegated, "node")
        return [
            ("goal", f"{outcome}: {goals}, on {counted(self.samples, 'sample')}"),
            ("products", f"{self.integer_share:.0%} in integers"),
            ("latency", latency_text(summary)),
            ("as floats", f"{self.float_latency_ms:.3f} ms" + _NO_FASTER * is_slower),
            ("delegated", f"{counted(summary.partitions, 'partition')}, {on_cpu} on the CPU"),
            ("size", size(len(self.preview))),
            *[("caution", _NO_SIGNATURE)] * (not self.has_signature),
            *(("FAILS", f"[{o.rule}] {o.remedy}") for o, *_ in obstacles_by_rule(summary)),
        ]


LAYER_COLUMNS = ("node", "op", "int8_snr_db", "int16_snr_db", "macs_share", "type", "note")
_RANKING = "The signal to noise of the outputs when one layer alone is quantized, the worst first:"


def recipe_rules(
    subgraph: Subgraph, bits: Mapping[int, int], halved: Collection[int]
) -> list[dict[str, Any]]:
    """Name each node that changes, so that what was not tried here stays as it is.

    A later rule overrides an earlier one. A node's scope is the names of its results.
    """
    rules = [{"regex": ".*", "operation": "*", "algorithm_key": "no_quantize"}]
    for node in subgraph.nodes:
        if node.index in bits or node.index in halved:
            scope = "".join(f"{t.name};" for t in node.outputs if t.name)[:_MOST_SCOPE_LETTERS]
            op = "CONV_2D_TRANSPOSE" if node.op == "TRANSPOSE_CONV" else node.op
            form = _integers(bits[node.index]) if node.index in bits else _FLOAT16_WEIGHTS
            rules.append({"regex": f"^{re.escape(scope)}$", "operation": op, **form})
    return rules


def _integers(bits: int) -> dict[str, Any]:
    activations = {"num_bits": bits, "symmetric": bits == 16, "granularity": "TENSORWISE"}
    weights = {"num_bits": 8, "symmetric": True, "granularity": "CHANNELWISE"}
    settings = {
        "activation_tensor_config": activations | {"dtype": "INT"},
        "weight_tensor_config": weights | {"dtype": "INT"},
        "compute_precision": "INTEGER",
        "explicit_dequantize": False,
    }
    return {"algorithm_key": "min_max_uniform_quantize", "op_config": settings}
