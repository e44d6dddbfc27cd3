"""Repairs of a subgraph as a whole: its sizes, the order of its nodes, and its names."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import get_effects

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.types import NamesAttr
from qcompiler.dialects.tfl.view import View, positions_of
from qcompiler.passes.tfl.plugin.obstacles import SELECTS, broadcast_choices, clashing_names
from qcompiler.passes.tfl.repairs.edit import Edit
from qcompiler.passes.tfl.repairs.faults import node_of
from qcompiler.passes.tfl.repairs.folding import constants_for
from qcompiler.passes.tfl.repairs.indexing import update_as_select
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Replacement, repair


def _nodes(subgraph: tfl.SubgraphOp) -> list[tfl.NodeOp]:
    return [op for op in subgraph.block.ops if isinstance(op, tfl.NodeOp)]


def runs_on_npu(subgraph: tfl.SubgraphOp, faults: Any) -> list[list[tfl.NodeOp]]:
    """Return the plugin's partitions: runs of nodes that it takes."""
    runs = groupby(_nodes(subgraph), lambda op: bool(faults(op)))
    return [list(run) for is_refused, run in runs if not is_refused]


def _values(subgraph: tfl.SubgraphOp) -> Iterator[SSAValue]:
    for op in subgraph.walk():
        arguments = (arg for region in op.regions for arg in region.block.args)
        yield from (v for v in (*op.results, *arguments) if isinstance(v.type, tfl.TensorType))


@repair(WHOLE_SUBGRAPH, "fold the nodes that would be a partition of constants")
def constant_partitions(subgraph: Any, b: Edit) -> Replacement:
    """A run of NPU nodes that reads only constants -> constants"""
    mender, is_changed = b.mender, False
    for run in runs_on_npu(subgraph, mender.faults) if mender.settings.runtime == "litert" else ():
        sources = {value.owner for op in run for value in filter(None, op.inputs)} - {*run}
        if all(isinstance(source, tfl.ConstantOp) for source in sources):
            for op in run:
                if op.parent and (constants := constants_for(op, here := b.at(op))):
                    values = dict(zip(op.results, constants, strict=True))
                    mender.replace(values, mender.added, here)  # type: ignore[arg-type]
                    is_changed = True
    return is_changed


@repair(WHOLE_SUBGRAPH, "put the CPU's nodes next to each other", needs_shapes=False)
def node_order(subgraph: Any, b: Edit) -> Replacement:
    """NPU, CPU, NPU, CPU, NPU -> NPU, CPU, CPU, NPU, where the nodes do not depend on each other"""
    faults, nodes = b.mender.faults, _nodes(subgraph)
    before = len(runs_on_npu(subgraph, faults))
    if b.mender.settings.runtime != "litert" or before < 2:
        return False
    stages: dict[Any, int] = {}  # Even ones are the CPU's.
    steady: list[tfl.NodeOp] = []  # NPU nodes that work on constants, and go with their readers.
    last_effect = None
    for op in nodes:
        sources: list[Any] = [value.owner for value in op.operands]
        if get_effects(op) is None:
            sources, last_effect = [*sources, last_effect], op
        earliest = max((stages.get(source, 0) for source in sources), default=0)
        stages[op] = earliest + (earliest % 2 == bool(faults(op)))
        is_steady = all(isinstance(s, tfl.ConstantOp) or s in steady for s in sources)
        steady += [op] * (is_steady and not faults(op))
    for op in reversed(steady):
        readers = (use.operation for result in op.results for use in result.uses)
        first = min((stages[own] for own in readers if own in stages), default=1)
        stages[op] = first - 1 + first % 2
    if len({stage for stage in stages.values() if stage % 2}) >= before:
        return False
    for op in sorted(nodes, key=stages.__getitem__):
        subgraph.block.detach_op(op)
        subgraph.block.insert_op_before(op, subgraph.block.last_op)
    return True


@repair(WHOLE_SUBGRAPH, "broadcast a partition's input in front of a quantized SELECT")
def broadcast_inputs(subgraph: Any, b: Edit) -> Replacement:
    """SELECT_V2(condition, an input of one row, y) -> SELECT_V2(condition, BROADCAST_TO, y)"""
    mender = b.mender
    for run in runs_on_npu(subgraph, mender.faults) if mender.settings.runtime == "litert" else ():
        for op in (op for op in run if op.op in SELECTS and mender.has_shapes(op)):
            here, shape = b.at(op), op.result.type.shape
            positions = (tensor.index for tensor in broadcast_choices(node_of(op)))
            for at in [at for at in positions if op.operands[at].owner not in run]:
                if op.op == "DYNAMIC_UPDATE_SLICE":
                    mender.replace(
                        {op.result: update_as_select.build(op, here)}, mender.added, here
                    )
                else:
                    op.operands[at] = here.broadcast_to(op.operands[at], list(shape), shape=shape)
    return bool(mender.added)


@repair(WHOLE_SUBGRAPH, "name every output in the signature, once", needs_shapes=False)
def whole_signature(subgraph: Any, b: Edit) -> Replacement:
    """A signature that names fewer or more outputs than its subgraph has -> one name for each"""
    ops = (op for op in b.mender.module.ops if isinstance(op, tfl.SignatureOp))
    signatures = [op for op in ops if op.text("subgraph") == subgraph.symbol]
    if b.mender.settings.runtime != "litert" or len(signatures) != 1:
        return False
    (signature,), given = signatures, signatures[0].indices("outputs")
    if len(given) == len(subgraph.outputs):
        return False
    view = View(subgraph, positions_of(b.mender.module), folded=False)
    view.write_numbers()
    values = {view.tensor(own).index: own for op in _nodes(subgraph) for own in op.results}
    values |= {view.tensor(own).index: own for own in (*subgraph.inputs, *subgraph.outputs)}
    edges = [view.tensor(own) for own in subgraph.outputs]
    unnamed, named = list(edges), {}
    for name, index in given.items():
        if (tensor := view.by_old_index[index]) in unnamed:
            unnamed.remove(tensor)
        else:
            edges.append(tensor)
        named[name] = tensor.index
    for tensor in unnamed:
        name = tensor.name or "output"
        while name in named:
            name += "_"
        named[name] = tensor.index
    subgraph.block.last_op.operands = [values[tensor.index] for tensor in edges]
    subgraph.properties["outputs"] = NamesAttr.of(edges)
    signature.set_indices("outputs", named)
    return True


@repair(WHOLE_SUBGRAPH, "give each tensor a name of its own", needs_shapes=False)
def tensor_names(subgraph: Any, b: Edit) -> Replacement:
    """Tensors with no name, or with the same -> tensor_7, conv_8"""
    if b.mender.settings.runtime != "litert":
        return False
    view = View(subgraph, positions_of(b.mender.module), folded=False)
    nodes, outputs = view.subgraph.nodes, view.subgraph.outputs
    partitions = [[view.nodes[op] for op in run] for run in runs_on_npu(subgraph, b.mender.faults)]
    if not any(clashing_names(nodes, outputs, partitions)):
        return False
    seen: set[str] = set()
    for tensor in dict.fromkeys([*view.subgraph.inputs, *outputs, *view.subgraph.tensors]):
        while (plain := re.sub(r"\W+", "_", tensor.name, flags=re.ASCII)) in seen or not plain:
            tensor.name = f"{tensor.name or 'tensor'}_{tensor.index}"
        seen.add(plain)
    for op in subgraph.block.ops:
        if op.results and not isinstance(op, tfl.NoValueOp):
            op.properties["names"] = NamesAttr.of([*map(view.tensor, op.results)])
    subgraph.properties["inputs"] = NamesAttr.of(view.subgraph.inputs)
    subgraph.properties["outputs"] = NamesAttr.of(outputs)
    return True


@repair(WHOLE_SUBGRAPH, "fix the free dimensions, and store every shape")
def fixed_shapes(subgraph: Any, b: Edit) -> Replacement:
    """An input of [?, 224, 224, 3] -> [1, 224, 224, 3], and so on for each tensor after it"""
    mender = b.mender
    types = {value: tfl.type_of(value).data for value in _values(subgraph)}
    free = {v: own for v, own in types.items() if own.shape_signature and not own.is_dynamic}
    # The plugin takes a free dimension for 1, and trusts the shapes that are stored.
    is_misread = mender.settings.runtime == "litert" and any(
        tuple(map(abs, own.shape_signature or ())) != own.shape for own in free.values()
    )
    is_stale = any(op.refusal and not mender.faults(op) for op in _nodes(subgraph))
    is_asked = mender.settings.is_resized
    if not (is_asked or is_stale or is_misread or (free and mender.has_shaped(subgraph))):
        return False
    for value, own in free.items():
        kind = tfl.TensorType(own._replace(shape_signature=None))
        Rewriter.replace_value_with_new_type(value, kind)
    return True
