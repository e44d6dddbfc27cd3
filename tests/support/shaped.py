"""Builds small models whose every shape is stored, as the plugin needs."""

import numpy as np
from xdsl.pattern_rewriter import PatternRewriter

import qcompiler as qc
from qcompiler import tfl
from qcompiler.compiling.options import CompileOptions
from qcompiler.compiling.repairing import Search
from qcompiler.running.packages import registry_of
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder


def built(function, *inputs):
    """Return the model of `function(builder, *inputs)`. An input is an array or a tensor type."""
    m = ModelBuilder()
    for own in inputs:
        scales = getattr(own, "quantization", None)
        details = {"scale": scales.scales[0], "zero_point": scales.zero_points[0]} if scales else {}
        m.input(own.shape, own.dtype.name, **details)
    module = qc.import_model(m.build([]))
    (subgraph,) = module.ops
    end = subgraph.block.last_op
    results = function(tfl.Builder(PatternRewriter(end), end), *subgraph.inputs)
    for at, value in enumerate(results if isinstance(results, list) else [results]):
        tfl.add_output(subgraph, value, f"y{at}")
    return qc.export_tflite(module)


def applied(model, repairs):
    """Return a model with these repairs, with no proof and no timing."""
    return Search(model, "model", CompileOptions(), registry_of(())).apply(repairs, ()).model


def ops_in(model):
    return [node.op for node in read_model(model).subgraphs[0].nodes]


def unread(model):
    """Return the ops with a result that nothing reads."""
    graph = read_model(model).subgraphs[0]
    read = {*graph.outputs, *(tensor for node in graph.nodes for tensor in node.inputs)}
    return [node.op for node in graph.nodes if not read.issuperset(node.outputs)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)
