"""The subgraphs that a live node calls, also where its records do not name them."""

from ctypes import Structure, c_bool, c_int, c_int64, c_uint32

from qcompiler.litert.graph import LiveGraph
from qcompiler.tflite.records import Node

_Dimensions = c_int64 * 8


# These follow LiteRT's builtin_op_data.h. The StableHLO ops that it lacks here have no kernel.
class _Scatter(Structure):
    _fields_ = (
        ("indices_are_sorted", c_bool),
        ("update_window_dims", _Dimensions),
        ("num_update_window_dims", c_int),
        ("inserted_window_dims", _Dimensions),
        ("num_inserted_window_dims", c_int),
        ("scatter_dims_to_operand_dims", _Dimensions),
        ("num_scatter_dims_to_operand_dims", c_int),
        ("index_vector_dim", c_int64),
        ("unique_indices", c_bool),
        ("update_computation_subgraph_index", c_int),
    )


class _ReduceWindow(Structure):
    _fields_ = (("window_and_padding", _Dimensions * 6), ("body_subgraph_index", c_int))


class _Case(Structure):
    _fields_ = (("branch_subgraph_indices", c_int * 20), ("num_branches", c_uint32))


def callees(graph: LiveGraph, node: Node) -> list[int]:
    """`node` must still have LiteRT's index."""
    is_stablehlo = node.op.startswith("STABLEHLO_") and not node.is_custom
    address = is_stablehlo and graph.node_and_registration(node.index)[0].builtin_data
    match address and node.op:
        case "STABLEHLO_SCATTER":
            return [_Scatter.from_address(address).update_computation_subgraph_index]
        case "STABLEHLO_REDUCE_WINDOW":
            return [_ReduceWindow.from_address(address).body_subgraph_index]
        case "STABLEHLO_CASE":
            params = _Case.from_address(address)
            return list(params.branch_subgraph_indices[: params.num_branches])
    return node.called_subgraphs
