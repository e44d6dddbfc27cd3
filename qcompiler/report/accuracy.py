"""Which measured error applies to a prediction or, if none does, why not."""

from collections import Counter

from qcompiler.runtime.manifest import Graph, Manifest
from qcompiler.targets import Accuracy

_MOST_CPU_SHARE = 0.1
_PRECISIONS = {"INT8": "int8", "UINT8": "int8", "INT16": "int16"}


def kind_of(graph: Graph) -> str:
    """Name the class of models whose errors are stated together, such as `int8_transformer`."""
    macs = Counter[str]()
    for node in graph.nodes:
        if node.macs and node.outputs:
            macs[_PRECISIONS.get(graph.tensors[node.outputs[0]].type, "float")] += node.macs
    precision = max(macs, key=macs.__getitem__, default="float")
    ops = Counter(node.op for node in graph.nodes)
    is_transformer = ops["SOFTMAX"] >= 2 and ops["BATCH_MATMUL"] >= 4  # Two layers of attention.
    return f"{precision}_{'transformer' if is_transformer else 'cnn'}"


def stated_error(
    manifest: Manifest, graph: Graph, cpu_share: float
) -> tuple[Accuracy | None, str | None]:
    """Return the error to expect, or else what the measurements do not cover."""
    reasons = list(manifest.unmeasured)
    if not manifest.latency_error and not reasons:
        reasons.append("this target, which is uncalibrated")
    operands = (
        graph.tensors[at] for node in graph.nodes if node.macs for at in node.inputs if at >= 0
    )
    if any(tensor.type in ("INT4", "UINT4", "INT2") for tensor in operands):
        reasons.append("weights of 4 bits or fewer")
    kind = kind_of(graph)
    if manifest.errors_by_kind and kind not in manifest.errors_by_kind:
        reasons.append(f"{kind} models")
    if cpu_share > _MOST_CPU_SHARE:
        reasons.append(f"the CPU, which takes {cpu_share:.0%} of the time")
    if reasons:
        return None, f"no error was measured for {', or for '.join(reasons)}"
    return manifest.errors_by_kind.get(kind, manifest.latency_error), None
