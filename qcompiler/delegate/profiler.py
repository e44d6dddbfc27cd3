"""Collects a delegate's profile until it is read."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from qcompiler.forks import after_fork
from qcompiler.runtime import profile
from qcompiler.runtime.profile import Conditions, GraphProfile, Level
from qcompiler.runtime.program import Program
from qcompiler.runtime.timing.simulation import Timeline, simulate
from qcompiler.targets import Target


@dataclass(eq=False)
class Subject:
    """A program, with the id and the op of each of its nodes."""

    name: str
    program: Program
    nodes: Mapping[int, tuple[int, str]]

    @cached_property
    def timeline(self) -> Timeline:
        return simulate(self.program)


class Profiler:
    def __init__(self, level: Level | None, target: Target) -> None:
        self._level = level
        self._target = target
        self._graphs: dict[Subject, GraphProfile] = {}
        self._was_read = False
        self._new_lock()
        after_fork(self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def finalized(self, subject: Subject, seconds: float) -> None:
        if self._level:
            events = profile.finalize_events(subject.program, 1e6 * seconds)
            with self._lock:
                self._graph(subject, self._level).finalize.append(events)

    def executed(self, subject: Subject, conditions: Conditions) -> None:
        if self._level:
            execution = profile.execute_events(subject.timeline, conditions, self._level)
            with self._lock:
                self._graph(subject, self._level).execute.append(execution)

    def take(self) -> bytes:
        with self._lock:
            graphs, self._graphs = [*self._graphs.values()], {}
            was_read, self._was_read = self._was_read, True
        if not self._level or (was_read and not graphs):
            return b""
        return profile.encode_profile(self._level, self._target.name, graphs)

    def _graph(self, subject: Subject, level: Level) -> GraphProfile:
        if subject not in self._graphs:
            ids = [index for index, _ in subject.nodes.values()]
            ops = profile.op_profiles(subject.timeline, subject.nodes, level)
            self._graphs[subject] = GraphProfile(
                subject.name, self._target.backend, ids, [], [], ops
            )
        return self._graphs[subject]
