"""Machines, as data files."""

from qcompiler.targets.catalog import list_targets, load_target
from qcompiler.targets.target import Accuracy, Cpu, PerformanceMode, Target

__all__ = ["Accuracy", "Cpu", "PerformanceMode", "Target", "list_targets", "load_target"]
