"""A condition that one runtime sets, with where it was seen."""

from collections.abc import Callable, Iterable

from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.runtime.manifest import Refusal
from qcompiler.tflite.records import Node

Check = Callable[[Node, Support], str | None]


class RuntimeRule(Rule, frozen=True):
    evidence: str
    ops: frozenset[str]
    """Empty for a rule that holds for every op."""
    lifted: str = ""
    """What later source changes about it."""


class RuleBook(list[RuntimeRule]):
    """A runtime's rules, in the order in which they are tried."""

    def rule(
        self, name: str, ops: str, requirement: str, remedy: str, evidence: str, lifted: str = ""
    ) -> Callable[[Check], Check]:
        def add(check: Check) -> Check:
            names = frozenset(ops.split())
            self.append(RuntimeRule(name, requirement, remedy, check, evidence, names, lifted))
            return check

        return add

    def of(self, op: str) -> list[RuntimeRule]:
        return [rule for rule in self if op in rule.ops or not rule.ops]


def first_broken(rules: Iterable[Rule], node: Node, support: Support) -> Refusal | None:
    for rule in rules:
        if offense := rule.offense(node, support):
            return Refusal(rule.name, rule.requirement, offense, rule.remedy)
    return None
