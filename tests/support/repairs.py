"""Repairs on their own, with no proof and no timing, and LiteRT's word on what they give."""

import numpy as np

from qcompiler.compiling.options import CompileOptions
from qcompiler.compiling.repairing import Search
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.litert.oracle import run_oracle
from qcompiler.passes.tfl.plugin.verdict import plugin_verdict
from qcompiler.passes.tfl.repairs.repair import chosen_repairs
from qcompiler.running.packages import registry_of
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.single_ops import OPS
from tests.support.single_ops.draw import MAKERS, Draw


class _Varied(Draw):
    def constant(self, shape, kind, scales=None):
        element, arrays = kind.split()[-1], np.random.default_rng(self.getrandbits(32))
        low, high = {"int2": (-2, 1), "int4": (-8, 7), "bool": (0, 1)}.get(element, (1, 100))
        values = arrays.integers(low, high + 1, shape)
        values = values / 50 - 1.01 if "float" in element else values
        return self.m.constant(values, element, **self._or_new(scales, kind))

    def mostly(self, scales, kind):
        return scales


def single_op(seed, ops=OPS):
    """Return a model of one random node."""
    draw = _Varied(seed, ModelBuilder())
    op = draw.choice(ops)
    MAKERS[op](draw, op)
    return draw.m.build()


def faults(model, target="sm8650"):
    """Return the plugin's obstacles, and the rule against each node that it refuses."""
    verdict = plugin_verdict(read_model(model), CompileOptions(target=target).machine)
    nodes = (pair for selection in verdict.subgraphs.values() for pair in selection.nodes)
    return [own.rule for own in (*verdict.obstacles, *(found for _, found in nodes if found))]


def repaired(model, allow=(), **options):
    """Return the model with every repair that applies, whatever it costs, and their names."""
    search = Search(model, "model", CompileOptions(**options), registry_of(()))
    found = search.apply(chosen_repairs(allow), ())
    return found.model, [own.name for own in found.repairs]


def outputs_of(model, inputs):
    return run_oracle(model, inputs, kernels="auto").outputs


def inputs_for(model, seed=0):
    return seeded_inputs(read_model(model).subgraphs[0], seed)


def snr_db(actual, expected):
    finite = np.isfinite(expected)
    actual, expected = (np.asarray(own, float)[finite] for own in (actual, expected))
    noise = np.sum((actual - expected) ** 2)
    return 10 * np.log10(max(np.sum(expected**2), 1e-300) / noise) if noise else np.inf


def assert_kept(actual, expected, what=""):
    """Integers keep their bytes, and floats 50 dB."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), what
        if theirs.dtype.kind == "f":
            assert snr_db(ours, theirs) >= 50, what
        else:
            np.testing.assert_array_equal(ours, theirs, str(what))
