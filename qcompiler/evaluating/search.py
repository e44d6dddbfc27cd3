"""`find_recipe`: the fewest layers to keep in 16 bits or float, so that a model meets a goal."""

import heapq
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache
from itertools import islice
from numbers import Real
from typing import Any

from qcompiler.compiling.sources import AnyModel
from qcompiler.data.dataset import Data, Source, inputs_of, with_progress
from qcompiler.data.files import raw_bytes
from qcompiler.errors import ModelError, OptionError
from qcompiler.evaluating.evaluate import named_models, scored_classes, split_keywords
from qcompiler.evaluating.measures import decibels
from qcompiler.evaluating.models import Subject
from qcompiler.evaluating.quantizer import (
    clips_bias,
    widths,
    worth_halving,
)
from qcompiler.evaluating.recipe import LAYER_COLUMNS, Recipe, recipe_rules
from qcompiler.evaluating.scoring import checked_values
from qcompiler.evaluating.trials import Bits, Trials
from qcompiler.evaluating.workers import Workers
from qcompiler.report.records import Records
from qcompiler.report.summary import Summary
from qcompiler.runtime.manifest import Graph, NodeInfo
from qcompiler.tflite.reader import read_model

Noises = Mapping[int, Mapping[int, float]]
"""By node and bits: the outputs' ratio of noise to signal, with only that node quantized."""

_AGREEMENT, _SNR_DB = 0.95, 20.0
"""Agreement alone is too easily met on samples whose top class is far ahead."""
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 128, 256 << 20
_RANKING_SAMPLES, _RANKING_MACS = 12, 4e12
"""The ranking runs the model twice for each layer, so a large one gets fewer samples."""
_TRIALS_IN_JOB = 8


def find_recipe(
    model: AnyModel,
    data: Data | Source | None = None,
    *,
    min_top1_agreement: float | None = None,
    min_snr_db: float | None = None,
    min_cosine: float | None = None,
    scores: int | str | None = None,
    signature: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Recipe:
    """Return a recipe with which ai-edge-quantizer gives a float model that meets a goal.

    By default the goal is 20 dB and, where there are classes, a top-1 agreement of 0.95. It uses
    up to 128 samples. The other keywords are as for `evaluate`.
    """
    data, options = split_keywords(data, options)
    pool = Workers(executor, workers)
    subject, context = Subject.compiled(*named_models(model, ())[0], options, signature)
    classes = scored_classes(subject, scores)
    given = {"top1_agreement": min_top1_agreement, "snr_db": min_snr_db, "cosine": min_cosine}
    goal = _goal(given, has_classes=classes is not None)
    taken = inputs_of(context, signature)
    samples = spread_samples(data, *taken)
    calls = [sample.inputs(values=checked_values(sample)) for sample in samples]
    trials = Trials.of(subject, classes, calls)
    choices = _choices(trials, as_float := context.signature_summary(signature))
    with pool:
        noises = _rank(trials, choices, pool, progress)
    steps = _steps(noises, [node.macs for node in subject.graph.nodes])
    subgraph = read_model(subject.source).subgraphs[subject.graph.index]
    large = worth_halving(subgraph) - {fallback.node for fallback in as_float.fallbacks}

    @cache
    def attempt(count: int) -> tuple[Bits, dict[str, float], Summary]:
        chosen = {node: min(own) for node, own in noises.items()} | dict(steps[:count])
        bits = _tidied({node: width for node, width in chosen.items() if width}, subject.graph)
        return bits, *trials.on_npu(trials.model(bits, large - bits.keys())[0])

    def meets_goal(count: int) -> bool:
        return all(attempt(count)[1][name] >= least for name, least in goal.items())

    count = 0 if meets_goal(0) else bisect_left(range(len(steps)), True, key=meets_goal)
    bits, reached, summary = attempt(count)
    halved = large - bits.keys()
    macs = Counter({node.index: node.macs for node in subject.graph.nodes})
    layers = [
        {
            "node": node,
            "op": subgraph.nodes[node].op,
            **{f"int{n}_snr_db": decibels(own[n]) if n in own else None for n in (8, 16)},
            "macs_share": macs[node] / max(macs.total(), 1),
            "type": f"int{bits[node]}" if node in bits else "float",
            "note": "its bias overflows"
            if clips_bias(subgraph.nodes[node], trials.ranges)
            else None,
            "tensor": subgraph.nodes[node].output.name,
        }
        for node, own in sorted(noises.items(), key=lambda item: -max(item[1].values()))
    ]
    return Recipe(
        recipe_rules(subgraph, bits, halved),
        Records(layers, LAYER_COLUMNS),
        goal,
        {name: reached[name] for name in goal},
        len(calls),
        sum(macs[node] for node in bits) / max(macs.total(), 1),
        replace(summary, model=subject.name),
        as_float.latency_ms,
        trials.model(bits, halved)[0],
        bool(context.signatures),
        subject.source if isinstance(subject.source, str) else None,
    )


def spread_samples(data: Data, *taken: Any) -> list[Any]:
    """Return as many samples as are worth holding, evenly spaced, since folders sort by class."""
    most = max(min(_MOST_SAMPLE_BYTES // (sum(map(raw_bytes, taken[0])) + 1), _MOST_SAMPLES), 1)
    step = max((data.total(*taken) or 0) / most, 1)
    places = {int(number * step) for number in range(most)}
    first = islice(data.samples(*taken), max(places) + 1)
    return [sample for number, sample in enumerate(first) if number in places]


def _goal(given: Mapping[str, float | None], has_classes: bool) -> dict[str, float]:
    goal = {name: least for name, least in given.items() if least is not None}
    for name, least in goal.items():
        most = math.inf if name == "snr_db" else 1
        if not isinstance(least, Real) or not 0 <= float(least) <= most:
            raise OptionError(f"min_{name} is {least!r}: give a number from 0 to {most}")
    if "top1_agreement" in goal and not has_classes:
        raise OptionError("no output scores classes: give scores, or a goal such as min_snr_db")
    return goal or ({"top1_agreement": _AGREEMENT} if has_classes else {}) | {"snr_db": _SNR_DB}


def _choices(trials: Trials, summary: Summary) -> dict[int, list[int]]:
    """Return the bits that each node may have, and still run on the NPU if it does as a float."""
    subject = trials.scorer.reference
    nodes = read_model(subject.source).subgraphs[subject.graph.index].nodes
    choices = {node.index: list(widths(node, trials.ranges)) for node in nodes}
    products = [node for node in subject.graph.nodes if node.macs]
    if not any(choices[node.index] for node in products or subject.graph.nodes):
        raise ModelError(
            f"{subject.name} has no layer of float32 weights that ai-edge-quantizer takes"
        )
    on_cpu = {fallback.node for fallback in summary.fallbacks}
    for width in (8, 16):
        bits: Bits = {node: width for node, own in choices.items() if width in own}
        for node in (trials.refused(bits) - on_cpu) & bits.keys():
            choices[node].remove(width)
    return choices


def _rank(
    trials: Trials, choices: Mapping[int, Sequence[int]], pool: Workers, progress: bool | None
) -> Noises:
    wanted = [(node, width) for node, own in choices.items() for width in own]
    macs = sum(node.macs for node in trials.scorer.reference.graph.nodes) * len(wanted)
    step = math.ceil(len(trials.calls) / min(max(_RANKING_MACS // (macs + 1), 2), _RANKING_SAMPLES))
    few = replace(trials, calls=trials.calls[::step], expected=trials.expected[::step])
    jobs = ((wanted[at : at + _TRIALS_IN_JOB],) for at in range(0, len(wanted), _TRIALS_IN_JOB))
    noises: dict[int, dict[int, float]] = {}
    with with_progress(None, len(wanted), progress, "trial") as bar:
        for (tried,), found in pool.map(few.noises, jobs):
            for (node, width), noise in zip(tried, found, strict=True):
                if noise < math.inf:
                    noises.setdefault(node, {})[width] = noise
            bar.update(len(tried))
    return noises


def _steps(noises: Noises, macs: Sequence[int]) -> list[tuple[int, int]]:
    """Order the changes of a node's bits, 0 for float, by the noise that each saves for its cost.

    A float layer costs its share of the layers and of the products, and a 16-bit one half of that.
    """
    costs, total = {8: 0, 16: 0.5, 0: 1}, max(sum(macs), 1)

    def best_step(node: int, width: int) -> tuple[float, int, int]:
        own, price = {**noises[node], 0: 0.0}, 1 / len(noises) + macs[node] / total
        return min(
            ((own[new] - own[width]) / (price * (costs[new] - costs[width])), node, new)
            for new in own
            if costs[new] > costs[width]
        )

    heap, steps = sorted(best_step(node, min(own)) for node, own in noises.items()), []
    while heap:
        _, node, width = heapq.heappop(heap)
        steps.append((node, width))
        if width:
            heapq.heappush(heap, best_step(node, width))
    return steps


def _tidied(bits: Bits, graph: Graph) -> Bits:
    """Leave a layer without products in float wherever that makes fewer values be converted."""
    users: dict[int, list[int]] = defaultdict(list)
    for node in graph.nodes:
        for index in (*node.inputs, *node.outputs):
            users[index].append(node.index)
    for index in (*graph.inputs, *graph.outputs):
        users[index].append(-1)
    computed = {*graph.inputs, *(index for node in graph.nodes for index in node.outputs)}

    def converted(node: NodeInfo, bits: Bits) -> int:
        return sum(
            math.prod(graph.tensors[index].shape) * len({*map(bits.get, users[index])})
            for index in computed & {*node.inputs, *node.outputs}
        )

    light = [node for node in graph.nodes if node.index in bits and not node.macs]
    for node in (*light, *reversed(light)):
        without = {other: width for other, width in bits.items() if other != node.index}
        if converted(node, without) < converted(node, bits):
            bits = without
    return bits
