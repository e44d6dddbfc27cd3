"""How a run is made."""

from typing import NamedTuple


class RunOptions(NamedTuple):
    threads: int = 1
    checked: bool = False
    seed: int = 0
    cpu_kernels: str = "auto"
