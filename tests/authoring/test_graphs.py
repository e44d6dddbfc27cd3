"""Cases that are small graphs, and claims that name nothing."""

from dataclasses import replace

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.authoring.findings import Mistake
from qcompiler.qhpi import Case, Kernel, OpInfo, OpPackage, Signature
from tests.support.plugins import inverter

SHAPES = [(1, 3, 5, 2)]


def doubled(g, x):
    return g.MUL(x, 2.0)


def doubler(factor=2, graph=doubled):
    def scale(handle, outputs, inputs):
        outputs[0].write_real(factor * inputs[0].read_real())

    def fuse(op):
        return op.create("acme::Twice", op.inputs[:1], op.outputs)

    kernels = [Kernel(scale, [Signature()], [Signature()])]
    cases = graph and (lambda x: [Case([x], graph=graph)])
    return OpInfo("Twice", kernels, patterns={"QNN_Multiply": fuse}, cases=cases)


def check(info):
    return qc.check_package(OpPackage("acme", [info]), shapes=SHAPES)


def finding_of(info):
    with pytest.raises(qc.CheckError) as caught:
        check(info)
    return caught.value.report.findings[0]


def test_a_fusion_is_held_against_the_unfused_ops_in_bytes_and_in_floats():
    assert check(doubler()).runs == {"acme::Twice": 6}
    finding = finding_of(doubler(factor=2.2))
    assert (finding.mistake, finding.shape) == (Mistake.WRONG_RESULT, (1, 1, 1, 1))
    assert "graph doubled" in finding.case


@pytest.mark.parametrize(
    ("graph", "text"),
    [
        (None, "give it cases with a graph"),
        (lambda g, x: g.ADD(x, x), "takes no node of any case's graph"),
        (lambda g, x: g.MULT(x, x), "did you mean MUL?"),
        (lambda g, x: g.MUL(x, x, axis=1), "MUL has no option axis"),
        (lambda g, x: x, "must return results of its nodes"),
    ],
)
def test_a_graph_that_checks_nothing_says_why(graph, text):
    assert text in finding_of(doubler(graph=graph)).detail


def test_a_graph_may_have_options_comparisons_and_several_results():
    def graph(g, x):
        chosen = g.SELECT(g.LESS(x, 0.5), x, g.ADD(x, x, fused_activation_function="RELU"))
        return g.MUL(chosen, 2.0), g.MEAN(x, [1, 2], keep_dims=True)

    assert check(doubler(graph=graph)).runs == {"acme::Twice": 6}


NEGATION = inverter(reference=np.negative, cases=lambda x: [])


@pytest.mark.parametrize(
    ("claim", "meant"), [("HARDSWISH", "HARD_SWISH"), ("odml.rmsnorm", "odml.rms_norm")]
)
def test_a_near_miss_of_a_known_op_is_a_mistake(claim, meant):
    finding = finding_of(replace(NEGATION, claims=claim))
    assert finding.mistake == Mistake.UNKNOWN_CLAIM
    assert f"did you mean {meant}?" in finding.detail


def test_another_unknown_claim_is_a_doubt():
    assert "the builtin is HARD_SWISH" in str(check(replace(doubler(), claims="HardSwish")))


def test_composites_are_not_claimed_all_at_once():
    with pytest.raises(qc.PackageError, match="claimed by its own name"):
        OpPackage("acme", [replace(NEGATION, claims="STABLEHLO_COMPOSITE")])
