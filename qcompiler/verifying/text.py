"""A verification in a terminal: the verdict last, where the eye lands."""

import math
from collections import Counter
from collections.abc import Iterator

from qcompiler.report.text import counted, printable, table
from qcompiler.verifying.measure import Difference
from qcompiler.verifying.result import Layer, Verification

_FP16_MAX = 65504
_FLOAT32_ROUNDING_DB = 100
_NOTABLE_SATURATION = 0.01
_NEIGHBOURS = 3
_MOST_NAME_LETTERS = 48
_WORDS = {
    "exact": "exact",
    "close": "close",
    "differs": "differing",
    "fused": "fused away",
    "folded": "folded",
    "cpu": "inside LiteRT",
    "unchecked": "unknown to LiteRT",
}


def verification_text(result: Verification, every_layer: bool = False) -> str:
    inputs = "the given inputs" if result.seed is None else f"inputs from seed {result.seed}"
    title = f"{result.model} on {result.target}, against LiteRT's reference kernels, on {inputs}"
    heading = ("node", "op", "tensor", "type", "status", "error", "from clean inputs", "saturated")
    shown = result.layers if every_layer else _notable(result)
    rows = table([heading, *map(_row, shown)], "><<<<<<>", "  ")
    return "\n".join([printable(title), "", rows, "", *map(printable, _findings(result))])


def _notable(result: Verification) -> list[Layer]:
    """Choose the outputs, the tensors that a finding names, and what leads up to a fault."""
    compared = [layer for layer in result.layers if layer.accumulated]
    chosen = {*result.outputs, _least_precise(result), _most_saturated(result)}
    for layer in (result.first_difference, result.first_overflow):
        if layer:
            at = compared.index(layer)
            chosen.update(compared[max(at - _NEIGHBOURS, 0) : at + 2])
    return [layer for layer in result.layers if layer in chosen]


def _row(layer: Layer) -> tuple[object, ...]:
    name = _short(layer.name) or f"#{layer.tensor}"
    errors = (layer.accumulated, layer.isolated)
    return (
        *(layer.node, layer.op, name, f"{layer.type}{list(layer.shape)}"),
        _WORDS[layer.status] + (", output" if layer.is_output else ""),
        *("" if error is None else _brief(error) for error in errors),
        f"{layer.saturation:.1%}" if layer.saturation else "",
    )


def _short(name: str) -> str:
    """Converters join the names of all that they fuse, and the last is the op's own."""
    return name if len(name) <= _MOST_NAME_LETTERS else f"...{name[3 - _MOST_NAME_LETTERS :]}"


def _brief(error: Difference) -> str:
    return f"{error.snr_db:.1f} dB, max {error.max_error:.3g}" if error.differing else "none"


def _full(error: Difference) -> str:
    share = f"{error.differing:,} of {counted(error.elements, 'value')}"
    return f"{share}, by up to {error.max_error:.3g} ({error.snr_db:.1f} dB)"


def _named(layer: Layer) -> str:
    return f"tensor {layer.tensor} {_short(layer.name)!r}, from node {layer.node} ({layer.op})"


def _least_precise(result: Verification) -> Layer | None:
    errors = {x: x.isolated.snr_db for x in result.layers if x.isolated and x.isolated.differing}
    return min(errors, key=errors.__getitem__, default=None)


def _most_saturated(result: Verification) -> Layer | None:
    notable = [x for x in result.layers if (x.saturation or 0) >= _NOTABLE_SATURATION]
    return max(notable, key=lambda layer: layer.saturation or 0, default=None)


def _findings(result: Verification) -> Iterator[str]:
    counts = Counter(layer.status for layer in result.layers)
    tally = ", ".join(f"{counts[key]} {word}" for key, word in _WORDS.items() if key in counts)  # type: ignore[index]
    yield f"{counted(len(result.layers), 'tensor')}: {tally or 'none is computed'}."
    if (layer := result.first_difference) and layer.accumulated:
        yield f"First to differ: {_named(layer)}: {_full(layer.accumulated)}."
        yield f"  {_diagnosis(layer, result.min_snr_db)}"
    if layer := result.first_overflow:
        count = counted(layer.overflows, "value")
        yield f"First fp16 overflow: {_named(layer)}: {count} infinite or NaN."
        yield f"  LiteRT's reach {layer.reference_peak:.6g} here, and fp16 ends at {_FP16_MAX}."
    if (layer := _least_precise(result)) and layer.isolated:
        yield f"Least precise from clean inputs: {_named(layer)}: {layer.isolated.snr_db:.1f} dB."
    if layer := _most_saturated(result):
        yield f"Most saturated: {_named(layer)}: {layer.saturation:.1%} at the ends of its range."
    if lacking := sorted({layer.op for layer in result.layers if layer.status == "unchecked"}):
        yield f"Not checked: LiteRT lacks {', '.join(lacking)}, and went on from our results."
    if result.default_kernels is None:
        yield "LiteRT's default kernels cannot run this model."
    for name, error in result.default_kernels or ():
        if error.snr_db < _FLOAT32_ROUNDING_DB:
            where = f"on {_short(name)!r}: {_full(error)}"
            yield f"LiteRT's default kernels differ from its own reference {where}."
    yield _verdict(result)


def _diagnosis(layer: Layer, min_snr_db: float) -> str:
    if not layer.inexact:
        return "It must be exact: this is a fault of qcompiler, or of an op package."
    if layer.isolated and layer.isolated.snr_db >= min_snr_db:
        return "From clean inputs it is close: the error comes from earlier layers."
    if layer.op == "LOCAL_RESPONSE_NORMALIZATION":
        return "LiteRT's reference drops a window's last channel, unlike its default kernel."
    advice = f"skip_nodes (--skip-nodes {layer.node}) leaves it to the CPU"
    return f"It differs from clean inputs too ({layer.inexact}): {advice}."


def _verdict(result: Verification) -> str:
    if not result.ok:
        return "MISMATCH"
    errors = [layer.accumulated.snr_db for layer in result.outputs if layer.accumulated]
    if not errors:
        return "OK, but no output was compared."
    if (worst := min(errors)) == math.inf:
        return "OK: the outputs equal LiteRT's, bit for bit."
    return f"OK: the worst output has {worst:.1f} dB, and {result.min_snr_db:g} are needed."
