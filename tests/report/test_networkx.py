import networkx

import qcompiler as qc
from tests.support.reports import EXAMPLE


def test_the_graph_has_each_nodes_record_and_each_edges_tensors():
    report = qc.compile(EXAMPLE).report
    graph = report.to_networkx()
    assert [record for _, record in graph.nodes(data=True)] == list(report.nodes)
    assert graph.edges[0, 1] == {"tensors": (report.nodes[0]["name"],), "bytes": 16 * 16 * 12}
    assert networkx.ancestors(graph, len(graph) - 1) == set(range(len(graph) - 1))
    graph.clear()
    assert len(report.to_networkx()) == len(report.nodes)
