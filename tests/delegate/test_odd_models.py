"""The delegate takes what `compile` takes, however the interpreter shows it the model."""

import numpy as np
import pytest

from qcompiler.litert.interpreter import open_interpreter
from tests.support.compare import assert_same
from tests.support.delegate import delegated_nodes, htp, interpreter_with, invoke
from tests.support.mixed import QUANTIZED, dense
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.shared import fault_inputs, fault_path


def test_a_signature_beside_a_scatter_is_delegated():
    delegate = htp(htp_precision="fp16")
    interpreter, x = interpreter_with(fault_path("49"), delegate), np.ones((4, 3), "f")
    assert [delegated_nodes(delegate, index) for index in range(3)] == [[[0]], [[1]], []]
    expected = reference_outputs(fault_path("49"), [x], signature="second")
    assert_same([interpreter.get_signature_runner("second")(x=x)["y"]], expected)


def test_strict_sees_a_signature_beside_a_scatter():
    with pytest.raises(RuntimeError, match=r"strict is set(.|\n)*STABLEHLO_SCATTER"):
        interpreter_with(fault_path("49"), htp(htp_precision="fp16", strict=True))


def test_a_model_that_needs_a_long_input_is_delegated():
    delegate, (x,) = htp(htp_precision="fp16"), fault_inputs("47")
    outputs = invoke(interpreter_with(fault_path("47"), delegate), [x])
    assert delegated_nodes(delegate) == [[0, 1]]
    assert_same(outputs, reference_outputs(fault_path("47"), [x], input_shapes={0: x.shape}))


def with_a_composite():
    """The body reads its operands in the other order, and returns an inner tensor too."""
    m = ModelBuilder()
    body = m.subgraph()
    second, first = (body.tensor((1, 8), **QUANTIZED) for _ in range(2))
    body.graph.inputs = [first, second]
    inner = body.op("SUB", [first, second], body.tensor((1, 8), **QUANTIZED))
    last = body.op(
        "ADD",
        [body.op("RELU", [inner], body.tensor((1, 8), **QUANTIZED)), first],
        body.tensor((1, 8), **QUANTIZED),
    )
    body.set_outputs([last, inner])
    x, results = m.input((1, 8), **QUANTIZED), [m.tensor((1, 8), **QUANTIZED) for _ in range(2)]
    options = {"name": "pair", "decomposition_subgraph_index": 1, "composite_attributes": [0]}
    m.op("STABLEHLO_COMPOSITE", [x, dense(m, x, 8)], results, **options)
    return m.build(m.op("SUB", results, m.tensor((1, 8), **QUANTIZED)))


@pytest.mark.parametrize(("limit", "count"), [(0, 3), (2, 2)])
def test_preserving_all_tensors_makes_each_node_a_partition(limit, count):
    source, delegate = with_a_composite(), htp(max_partitions=limit)
    interpreter = open_interpreter(source, "reference", [delegate], preserve_tensors=True)
    summary, inputs = delegate.summary, random_inputs(source)
    assert [1] in delegated_nodes(delegate)
    assert (summary.nodes_delegated, summary.partitions, len(delegate.subgraphs)) == (count,) * 3
    assert len(summary.input_shapes) == 1
    assert_same(invoke(interpreter, inputs), reference_outputs(source, inputs))
