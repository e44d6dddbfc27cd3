"""How one TFLite op is described: its support rules, result shapes, folding and lowering."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from qcompiler.passes.lowering.builder import Builder
from qcompiler.qhpi import Array, Machine, OpRef, Shape
from qcompiler.tflite.records import Node


class Support(Struct, frozen=True):
    """What the rules judge a node against."""

    backend: str
    """htp, dsp or gpu."""
    machine: Machine
    floats: bool
    """Whether float arithmetic may be delegated."""
    runtime: str = "qnn"


class Rule(Struct, frozen=True):
    """A condition for delegating a node. It gives the check, the message and the docs' line."""

    name: str
    requirement: str
    """A sentence that says what must hold."""
    remedy: str
    """A sentence that says what to change."""
    offense: Callable[[Node, Support], str | None]
    """Returns the offending value, or None if the node keeps the rule."""


class Lowering(Struct, frozen=True):
    """Everything that the compiler knows about one TFLite op."""

    op: str
    lower: Callable[[Builder, Node], OpRef | Sequence[OpRef]] | None
    """Builds the node's results, once it keeps every rule. None for an op that only folds."""
    shapes: Callable[[Node], Sequence[Shape] | None]
    """Works out the result shapes from the inputs, or returns None if they depend on data.

    It runs before the rules, for any types. It raises ModelError for operands that disagree.
    """
    rules: Sequence[Rule] = ()
    """Beyond the rules that every node must keep. The first that is broken is reported."""
    fold: Callable[[Node], Sequence[Array] | None] | None = None
    """Computes the results exactly as LiteRT would, or returns None to leave the node alone.

    It runs when every input is a constant.
    """
    reads_shapes_only: bool = False
    """Whether it folds whatever its inputs hold, as SHAPE does."""
    computes: bool = True
    """False for an op that needs no float arithmetic even on floats, such as QUANTIZE."""
