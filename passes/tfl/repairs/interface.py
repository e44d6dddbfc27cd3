"""How repairs have changed a subgraph's inputs and outputs. The proof follows, as an app must."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from qcompiler.qhpi import Array

Conversion = Callable[[Array], Array]


class State(NamedTuple):
    """An input and an output that were added, by their positions, and the first value."""

    input: int
    output: int
    initial: Array
    metadata: str = ""
    """The entry that holds the first value's bytes, unless that is real zeros."""


@dataclass
class Interface:
    """Old edges keep their positions."""

    inputs: dict[int, Conversion] = field(default_factory=dict)
    """From the source model's array to the one that this takes."""
    outputs: dict[int, Conversion] = field(default_factory=dict)
    """From the array that this gives to the source model's."""
    state: list[State] = field(default_factory=list)

    def convert_input(self, position: int, step: Conversion) -> None:
        earlier = self.inputs.get(position)
        self.inputs[position] = (lambda array: step(earlier(array))) if earlier else step

    def restore_output(self, position: int, step: Conversion) -> None:
        earlier = self.outputs.get(position)
        self.outputs[position] = (lambda array: earlier(step(array))) if earlier else step
