"""What a compile says of its op packages."""

import pytest

import qcompiler as qc
from qcompiler.qhpi import OpInfo, OpPackage
from tests.support.plugins import chain, example, inverter
from tests.support.reports import EXAMPLE


@pytest.mark.parametrize(
    ("info", "reason"),
    [
        (inverter(claims="MAX_POOL2D"), "has no MAX_POOL2D for the NPU, though it has MAX_POOL_2D"),
        (
            inverter(claims="MAX_POOL_2D", accepts=lambda node: "it is too small"),
            "at node 5, acme::Op does not accept it: it is too small",
        ),
        (OpInfo("Op", patterns={"QNN_Add": lambda op: None}), "patterns of acme::Op match nothing"),
    ],
)
def test_a_named_package_that_takes_no_node_is_reported(info, reason, caplog):
    qc.compile(EXAMPLE, op_packages=[OpPackage("acme", [info])])
    (message,) = caplog.messages
    assert message.startswith("the op package 'acme' took no node")
    assert reason in message


def test_a_package_that_takes_a_node_is_not(caplog):
    qc.compile(chain(), op_packages=[OpPackage("acme", [inverter(), inverter("Other")])])
    assert caplog.messages == []


def test_the_summary_lists_the_nodes_that_rest_on_a_package_even_if_it_only_rewrites():
    context = qc.compile(chain("Mish", "Mish", dtype="float32"), op_packages=[example("mish")])
    summary = qc.load(context.to_bytes()).summary
    assert list(summary.package_nodes.values()) == [(0, 1)]
    assert "Mish takes 2 nodes (0, 1); a stock phone lacks it" in str(summary)
    assert "a stock phone lacks it" in summary._repr_html_()
    assert qc.compile(EXAMPLE).summary.package_nodes == {}
