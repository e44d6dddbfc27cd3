"""Which nodes the plugin takes. It translates each alone, and asks Qualcomm's validator."""

from qcompiler.passes.tfl.plugin import index_rules, layer_rules, operand_rules
from qcompiler.passes.tfl.runtime_rule import RuleBook

STACK = "LiteRT 2.2.0 with QAIRT 2.51.0"
"""What the rules were held against."""

RULES = RuleBook([*operand_rules.RULES, *index_rules.RULES, *layer_rules.RULES])
"""The later ones count on operands that have passed the first."""
