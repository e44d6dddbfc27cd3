"""What a blob says about its model: graphs, nodes, tensors, and a program for each partition."""

from dataclasses import dataclass

from msgspec import UNSET, Struct, UnsetType

from qcompiler.errors import InputError
from qcompiler.runtime.program import Count, Program
from qcompiler.targets.target import Accuracy, Cpu

PARTITION_PREFIX = "qcompiler.partition."


class TensorInfo(Struct, frozen=True):
    """A tensor of the source model."""

    index: Count
    name: str
    type: str
    """TFLite's name, such as INT8."""
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None


class Refusal(Struct, frozen=True):
    """Why a node stays on the CPU."""

    rule: str
    requirement: str
    offense: str
    remedy: str
    is_real: bool = True
    """False if the runtime puts the node on the NPU, and only qcompiler cannot model it there."""


@dataclass(frozen=True)
class Obstacle:
    """Something that makes the runtime's own compile fail as a whole, or its result wrong."""

    rule: str
    requirement: str
    offense: str
    remedy: str
    subgraph: Count
    node: Count | None
    tensor: Count | None


class NodeInfo(Struct, frozen=True):
    """A node of the source model, and where it runs."""

    index: Count
    op: str
    name: str
    inputs: tuple[int, ...]
    """Tensor indices, with -1 for an optional input that is left out."""
    outputs: tuple[int, ...]
    macs: int
    constant_bytes: int
    partition: Count | None
    refusal: Refusal | None
    inexact: str | None
    """Why its results may differ from LiteRT's, if they may."""
    is_folded: bool = False
    """Its results were worked out at compile time."""


class Partition(Struct, frozen=True):
    """Nodes that run on the NPU in one call."""

    nodes: tuple[Count, ...]
    inputs: tuple[Count, ...]
    """Tensor indices, in the order of the program's inputs."""
    outputs: tuple[Count, ...]
    program: Program
    state: tuple[Count, ...] = ()
    """The variables among the inputs. The program gives their new values after the outputs."""


class Graph(Struct, frozen=True):
    """A compiled subgraph."""

    index: Count
    name: str
    inputs: tuple[Count, ...]
    outputs: tuple[Count, ...]
    tensors: list[TensorInfo]
    """By index."""
    nodes: list[NodeInfo]
    partitions: list[Partition]


class Entry(Struct, frozen=True):
    """A signature: names for the inputs and outputs of a subgraph."""

    key: str
    graph: Count
    """The subgraph's index in the source model."""
    inputs: dict[str, Count]
    outputs: dict[str, Count]


class Manifest(Struct, frozen=True):
    """All of a blob but its constants and its remainder."""

    compiler: str
    model: str
    target: str
    backend: str
    tcm_bytes: Count
    latency_error: Accuracy | None
    options: dict[str, str | int | float | bool | None]
    packages: dict[str, str]
    """The version of each op package that the programs need."""
    graphs: list[Graph]
    """The main subgraph first."""
    signatures: list[Entry]
    cpu: Cpu = Cpu()
    errors_by_kind: dict[str, Accuracy] = {}
    unmeasured: tuple[str, ...] = ()
    """What the measurements behind `latency_error` do not cover of the target and the options."""
    stack: str = ""
    """What the runtime's rules were held against."""
    obstacles: tuple[Obstacle, ...] = ()
    miscomputed: tuple[Obstacle, ...] | UnsetType = UNSET
    """What the runtime compiles and gets wrong. Only a blob that has some stores the field."""


def needs_litert(graph: Graph) -> bool:
    """Tell whether a graph has CPU nodes, or an output that only the remainder holds."""
    given = {*graph.inputs, *(index for part in graph.partitions for index in part.outputs)}
    return any(node.partition is None for node in graph.nodes) or not given >= {*graph.outputs}


def partition_name(graph: int, partition: int) -> str:
    """Return the custom op that stands for a partition in the remainder."""
    return f"{PARTITION_PREFIX}{graph}.{partition}"


def find_signature(manifest: Manifest, key: str | None) -> tuple[Graph, Entry | None]:
    """Return a signature's graph and entry or, for None, the main graph and any entry of it."""
    main, entries = manifest.graphs[0], manifest.signatures
    if key is None:
        return main, next((entry for entry in entries if entry.graph == main.index), None)
    for entry in entries:
        if entry.key == key:
            return next(graph for graph in manifest.graphs if graph.index == entry.graph), entry
    known = ", ".join(repr(entry.key) for entry in entries) or "none"
    raise InputError(f"the model has no signature {key!r}: it has {known}")
