"""Verification whose errors name an op and its location, and not the whole module."""

from collections.abc import Callable

from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import DiagnosticException, VerifyException

from qcompiler.dialects.locations import locate


def problem_in(module: Operation, place: Callable[[Operation], str] = lambda _: "") -> str | None:
    """Describe the first op that is invalid. `place` gives a parsed op's line in its text."""
    for op in module.walk(region_first=True):
        try:
            op.verify(verify_nested_ops=False)
        except (DiagnosticException, ValueError) as error:
            return f"{place(op)}{locate(op)}: {error.args[0]}"
    return None


def verify_definition_order(block: Block) -> None:
    """Refuse a use before its definition, which xDSL's own verifier accepts."""
    defined: set[SSAValue] = set(block.args)
    for op in block.ops:
        if not defined.issuperset(op.operands):
            raise VerifyException(f"{locate(op)} uses a value that is not defined before it")
        defined.update(op.results)
