"""Which kernels accept an op: by signature and predicate, and never by cost."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from qcompiler.errors import NoKernelError
from qcompiler.passes.qhpi.graph.callbacks import call
from qcompiler.passes.qhpi.graph.nodes import CONSTANT, Node, Value
from qcompiler.passes.qhpi.kernels.tensors import unplaced
from qcompiler.passes.settings import Settings
from qcompiler.qhpi import AnyLayout, Kernel, Layout, MemLoc, Resource, Signature, Tensor
from qcompiler.qhpi.layouts import is_flat, stored_bytes


class Candidate(Struct, frozen=True):
    """A kernel whose signatures accept an op, with a signature and a layout for each operand."""

    position: int
    kernel: Kernel
    inputs: Sequence[Signature]
    outputs: Sequence[Signature]
    input_layouts: tuple[AnyLayout, ...]
    output_layouts: tuple[AnyLayout, ...]

    @property
    def layouts(self) -> tuple[AnyLayout, ...]:
        return self.input_layouts + self.output_layouts


def candidates(op: Node) -> list[Candidate]:
    """Return the kernels that the signatures allow, those with the preferred layouts first."""
    forms = [
        (v.definition.type, len(v.shape), math.prod(v.shape) == 1, v.op.kind == CONSTANT)
        for v in op.operands + op.results
    ]
    key = (op.kind, len(op.results), *forms)
    if (orders := op.graph.memo.get(key)) is None:
        kernels = enumerate(op.info.kernels)
        found = [_candidate(op, at, kernel) for at, kernel in kernels if not _mismatch(op, kernel)]
        orders = op.graph.memo[key] = {None: found}
    if op.prefers not in orders:
        found = orders[op.prefers] = list(orders[None])
        for preferred in [c for c in found if c.position == op.prefers]:
            found.sort(key=lambda candidate: candidate.layouts != preferred.layouts)
    ordered: list[Candidate] = orders[op.prefers]
    return ordered


def matches(op: Node) -> Iterator[Candidate]:
    """Yield the candidates that their predicates allow too."""
    return (candidate for candidate in candidates(op) if passes_predicate(op, candidate))


def no_kernel_error(ops: Sequence[Node]) -> NoKernelError:
    reasons: dict[int, str] = {}
    for op in ops:
        faults = [
            f"{kernel.name}: {_mismatch(op, kernel) or 'its predicate refuses'}"
            for kernel in op.info.kernels
        ]
        listed = "; ".join(dict.fromkeys(faults)) or "it has none, and no rewrite replaced it"
        reasons.setdefault(op.sources[0], f"no kernel of {op.kind} matches ({listed})")
    node, reason = next(iter(reasons.items()))
    return NoKernelError(f"node {node}: {reason}", reasons, ops[0].graph.edges["subgraph"])


def memory_for(value: Value, signature: Signature, layout: AnyLayout, settings: Settings) -> MemLoc:
    """Return where a tensor is put for a kernel."""
    if not settings.has_tcm:
        return MemLoc.DDR_ONLY
    if signature.mem_placement != MemLoc.DDR_OR_TCM:
        return signature.mem_placement
    is_large = stored_bytes(value.definition, layout) > settings.machine.tcm_bytes // 4
    return MemLoc.DDR_ONLY if is_large or value.op.kind == CONSTANT else MemLoc.TCM_ONLY


def _mismatch(op: Node, kernel: Kernel) -> str | None:
    if kernel.resources == Resource.HMX and not op.machine.has_hmx:
        return "the machine has no HMX"
    outputs, inputs = [v.definition for v in op.results], [v.definition for v in op.operands]
    problem = kernel.mismatch(outputs, inputs)
    return problem or (_beyond_hmx(op, kernel) if kernel.resources == Resource.HMX else None)


def _beyond_hmx(op: Node, kernel: Kernel) -> str | None:
    for role, values, signatures in (
        ("input", op.operands, kernel.input_signatures(len(op.operands))),
        ("output", op.results, kernel.output_signatures(len(op.results))),
    ):
        for position, (value, signature) in enumerate(zip(values, signatures, strict=True)):
            is_parameter = value.is_constant and is_flat(signature.layout_for(value.definition))
            if signature.mem_placement == MemLoc.DDR_ONLY and value.type.size and not is_parameter:
                return f"{role} {position} is DDR_ONLY, which on HMX only a flat constant can be"
    return None


def _candidate(op: Node, position: int, kernel: Kernel) -> Candidate:
    inputs = kernel.input_signatures(len(op.operands))
    outputs = kernel.output_signatures(len(op.results))
    if kernel.resources == Resource.HMX:
        inputs, outputs = list(map(_for_hmx, inputs)), list(map(_for_hmx, outputs))
    return Candidate(
        position,
        kernel,
        inputs,
        outputs,
        _layouts(inputs, op.operands),
        _layouts(outputs, op.results),
    )


def _for_hmx(signature: Signature) -> Signature:
    """HMX cannot reach DDR, so only what asks to stay there does: its parameters."""
    is_free = signature.mem_placement == MemLoc.DDR_OR_TCM
    return signature._replace(mem_placement=MemLoc.TCM_ONLY) if is_free else signature


def _layouts(signatures: Sequence[Signature], values: Sequence[Value]) -> tuple[AnyLayout, ...]:
    return tuple([s.layout_for(v.definition) for s, v in zip(signatures, values, strict=True)])


def passes_predicate(op: Node, candidate: Candidate) -> bool:
    if candidate.kernel.predicate is None:
        return True
    return bool(call(op, "predicate", candidate.kernel.predicate, op, _Inputs(op, candidate)))


class _Inputs(Sequence[Tensor]):
    """What a predicate sees. Each tensor is made when it is read, as most never are."""

    def __init__(self, op: Node, candidate: Candidate) -> None:
        self._op, self._candidate = op, candidate

    def __len__(self) -> int:
        return len(self._op.operands)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[position] for position in range(len(self))[at]]
        candidate = self._candidate
        operand = self._op.operands[at], candidate.inputs[at], candidate.input_layouts[at]
        return unplaced(*operand, memory_for(*operand, self._op.graph.settings))


def takes_any_layout(signature: Signature) -> bool:
    return signature.layout == Layout.ANY
