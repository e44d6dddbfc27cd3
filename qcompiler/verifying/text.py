"""A verification in a terminal: the verdict last, where the eye lands."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator

from qcompiler.qhpi import fp16
from qcompiler.report.text import counted, miscomputed_texts, obstacle_texts, printable, table
from qcompiler.verifying.findings import Findings, Layer, RangeLoss, Remedy, Repair, Status
from qcompiler.verifying.measure import Difference

_FLOAT32_ROUNDING_DB = 100
_NOTABLE_SATURATION = 0.01
_NEIGHBOURS = 3
_MOST_NAME_LETTERS = 48
_WORDS: dict[Status, str] = {
    "exact": "exact",
    "close": "close",
    "differs": "differing",
    "fused": "fused away",
    "folded": "folded",
    "cpu": "inside LiteRT",
    "unchecked": "unknown to LiteRT",
}


def verification_text(result: Findings, every_layer: bool = False) -> str:
    inputs = "the given inputs" if result.seed is None else f"inputs from seed {result.seed}"
    if result.sample:
        inputs = result.sample + f", the worst of {result.samples:,} samples" * (result.samples > 1)
    title = f"{result.model} on {result.target}, against LiteRT, on {inputs}"
    heading = ("node", "op", "tensor", "type", "status", "error", "from clean inputs", "saturated")
    shown = result.layers if every_layer else _notable(result)
    rows = table([heading, *map(_row, shown)], "><<<<<<>", "  ")
    return "\n".join([printable(title), "", rows, "", *map(printable, _findings(result))])


def _notable(result: Findings) -> list[Layer]:
    """Choose the outputs, the tensors that a finding names, and what leads up to a fault."""
    compared = [layer for layer in result.layers if layer.accumulated]
    chosen = {
        *result.outputs,
        *(x for x in compared if x.wrong),
        _least_precise(result),
        _most_saturated(result),
    }
    loss = result.range_loss
    for layer in (result.first_difference, loss and loss.layer, loss and loss.harmed):
        if layer and layer in compared:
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
    link = "read by" if layer.status == "unchecked" else "from"
    return f"tensor {layer.tensor} {_short(layer.name)!r}, {link} node {layer.node} ({layer.op})"


def _least_precise(result: Findings) -> Layer | None:
    values = [layer for layer in result.layers if layer.wrong is None]
    errors = {x: x.isolated.snr_db for x in values if x.isolated and x.isolated.differing}
    return min(errors, key=errors.__getitem__, default=None)


def _most_saturated(result: Findings) -> Layer | None:
    notable = [x for x in result.layers if (x.saturation or 0) >= _NOTABLE_SATURATION]
    return max(notable, key=lambda layer: layer.saturation or 0, default=None)


def _findings(result: Findings) -> Iterator[str]:
    counts = Counter(layer.status for layer in result.layers)
    tally = ", ".join(f"{counts[key]} {word}" for key, word in _WORDS.items() if key in counts)
    yield f"{counted(len(result.layers), 'tensor')}: {tally or 'none is computed'}."
    if (layer := result.first_difference) and layer.accumulated:
        yield f"First to differ: {_named(layer)}: {_full(layer.accumulated)}."
        if not (result.first_overflow and result.first_overflow.tensor == layer.tensor):
            yield f"  {_diagnosis(layer, result.min_snr_db)}"
    if result.range_loss:
        yield from _range_loss(result.range_loss)
    yield from _indices(result)
    if (layer := _least_precise(result)) and layer.isolated:
        yield f"Least precise from clean inputs: {_named(layer)}: {layer.isolated.snr_db:.1f} dB."
    if layer := _most_saturated(result):
        yield f"Most saturated: {_named(layer)}: {layer.saturation:.1%} at the ends of its range."
    if lacking := sorted({layer.op for layer in result.layers if layer.status == "unchecked"}):
        yield (
            f"Not checked: LiteRT lacks {', '.join(lacking)}, or a custom op fused with it, "
            "and went on from our results."
        )
    yield from _not_compared(result)
    if result.ok and (layer := next((x for x in result.layers if x.at_risk), None)):
        yield f"At risk: {_named(layer)} reaches {layer.reference_peak:,.6g}."
        yield (
            f"  It is right here, but Qualcomm's emulator loses values past {fp16.IEEE_MAX:,.0f} "
            "between ops that are fused here."
        )
    if result.default_kernels is None:
        yield "LiteRT's default kernels cannot run this model."
    for name, error in result.default_kernels or ():
        if error.snr_db < _FLOAT32_ROUNDING_DB:
            where = f"on {_short(name)!r}: {_full(error)}"
            yield f"LiteRT's default kernels differ from its own reference {where}."
    on_a_phone = (*obstacle_texts(result.obstacles), *miscomputed_texts(result.miscomputed))
    yield from (f"Beyond this, {text}" for text in on_a_phone)
    if repair := result.repair:
        yield f"Remedy, tried: after `{repair.command}` it matches, and takes {_times(repair)}."
    if result.remedy:
        yield _remedy(result.remedy)
    yield _verdict(result) + _reservation(result)


def _range_loss(loss: RangeLoss) -> Iterator[str]:
    count, extreme = counted(loss.count, "value"), f"{loss.extreme:,.6g}"
    if loss.kind == "overflow":
        yield f"First fp16 overflow: {_named(loss.layer)}: {count} saturated."
        cause = f"LiteRT's reach {extreme} here, and fp16 saturates past {fp16.IEEE_MAX:,.0f}."
    elif loss.kind == "underflow":
        yield f"First fp16 underflow: {_named(loss.layer)}: {count} lost."
        cause = f"LiteRT's go down to {extreme} here, and fp16 loses digits under 6.1e-05."
    else:
        yield f"An index or position held in fp16: {_named(loss.layer)}: {count} rounded."
        cause = f"These whole numbers reach {extreme}, and fp16 has them all only up to 2,048."
    is_own = loss.harmed.tensor == loss.layer.tensor
    yield f"  {cause}" + ("" if is_own else f" That spoils {_named(loss.harmed)}.")


def _indices(result: Findings) -> Iterator[str]:
    if (layer := next((x for x in result.layers if x.wrong), None)) and layer.accumulated:
        share = f"{layer.wrong:,} of {layer.accumulated.elements:,}"
        yield f"Wrong indices or classes: {_named(layer)}: {share}, and not by a near tie."
    if tied := [layer for layer in result.layers if layer.near_ties]:
        count = counted(sum(layer.near_ties for layer in tied), "near tie")
        yield f"{count} went the other way, first in {_named(tied[0])}."


def _not_compared(result: Findings) -> Iterator[str]:
    faults = {(x.op, x.litert_fault): x for x in reversed(result.layers) if x.litert_fault}
    for layer in reversed(faults.values()):
        yield f"LiteRT's fault, not qcompiler's: in {_named(layer)}, {layer.litert_fault}."
    for layer in result.outputs:
        if layer.overflows and not layer.fails:
            yield f"Saturated in fp16: {counted(layer.overflows, 'value')} of {_named(layer)}."
        if layer.reference_nans:
            count = counted(layer.reference_nans, "NaN")
            yield f"Not compared: {count} of LiteRT's own in {_named(layer)}."


def _remedy(remedy: Remedy) -> str:
    def flag(name: str, value: object) -> str:
        option = "--" + name.replace("_", "-")
        if value is False:
            return f"no {option}"
        values = value if isinstance(value, list) else [value]
        return f"{option} {shlex.quote(','.join(map(str, values)))}"

    flags = " ".join(flag(*option) for option in remedy.options.items())
    return f"Remedy, tried: with {flags} it matches, and takes {_times(remedy)}."


def _times(remedy: Remedy | Repair) -> str:
    return f"{remedy.latency_ms:.3g} ms, from {remedy.latency_before_ms:.3g}"


def _diagnosis(layer: Layer, min_snr_db: float) -> str:
    if not layer.inexact:
        return "It must be exact: this is a fault of qcompiler, or of an op package."
    if layer.wrong is not None:
        return "An index is right or wrong, however near."
    if layer.isolated and layer.isolated.snr_db >= min_snr_db:
        return "From clean inputs it is close: the error comes from earlier layers."
    return f"It differs from clean inputs too ({layer.inexact})."


def _verdict(result: Findings) -> str:
    if not result.ok:
        return "MISMATCH"
    errors = {x: x.accumulated.snr_db for x in result.outputs if x.accumulated}
    if not errors:
        return "OK, but no output was compared."
    if (worst := min((errors[x] for x in errors if not x.near_ties), default=math.inf)) == math.inf:
        if any(x.near_ties or x.litert_fault or x.reference_nans for x in result.layers) or any(
            layer.overflows for layer in errors
        ):
            return "OK: the outputs equal LiteRT's, but for what is said above."
        return "OK: the outputs equal LiteRT's, bit for bit."
    return f"OK: the worst output has {worst:.1f} dB, and {result.min_snr_db:g} are needed."


def _reservation(result: Findings) -> str:
    if result.ok and result.obstacles:
        return " But the file FAILS to compile for a phone."
    return " But a phone gets it WRONG." if result.ok and result.miscomputed else ""
