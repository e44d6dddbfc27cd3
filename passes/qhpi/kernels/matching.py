"""Which kernels accept an op: by signature and predicate, and never by cost."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from qcompiler.errors import NoKernelError
from qcompiler.passes.qhpi.graph.callbacks import call
from qcompiler.passes.qhpi.graph.nodes import Form, Node, Value
from qcompiler.passes.qhpi.kernels.tensors import unplaced
from qcompiler.passes.settings import Settings
from qcompiler.qhpi import (
    AnyLayout,
    Kernel,
    Layout,
    MemLoc,
    OpInfo,
    OutputDef,
    Resource,
    Signature,
    Tensor,
)
from qcompiler.qhpi.layouts import is_flat, stored_bytes


class Candidate(Struct, frozen=True):
    """A kernel whose signatures accept an op, with a signature and a layout for each operand."""

    position: int
    kernel: Kernel
    inputs: Sequence[Signature]
    outputs: Sequence[Signature]
    input_layouts: tuple[AnyLayout, ...]
    output_layouts: tuple[AnyLayout, ...]
    layouts: tuple[AnyLayout, ...]
    """Those of the inputs, then those of the outputs."""


class _Operands(Struct, frozen=True):
    inputs: Sequence[OutputDef]
    outputs: Sequence[OutputDef]
    are_constant: Sequence[bool]


def candidates(op: Node) -> Sequence[Candidate]:
    """Return the kernels that the signatures allow, those with the preferred layouts first."""
    forms = [value.form for value in op.operands + op.results]
    return _candidates(op.info, op.machine.has_hmx, op.prefers, len(op.operands), *forms)


@lru_cache(maxsize=1 << 12)
def _candidates(
    info: OpInfo, has_hmx: bool, prefers: int | None, input_count: int, *forms: Form
) -> Sequence[Candidate]:
    if prefers is not None:
        found = _candidates(info, has_hmx, None, input_count, *forms)
        preferred = [own.layouts for own in found if own.position == prefers]
        return sorted(found, key=lambda own: own.layouts not in preferred)
    alike = [OutputDef(kind, (1 if is_scalar else 2,) * rank) for kind, rank, is_scalar, _ in forms]
    operands = _Operands(alike[:input_count], alike[input_count:], [form[3] for form in forms])
    return [
        _candidate(operands, at, kernel)
        for at, kernel in enumerate(info.kernels)
        if not _mismatch(operands, kernel, has_hmx)
    ]


def matches(op: Node) -> Iterator[Candidate]:
    """Yield the candidates that their predicates allow too."""
    return (candidate for candidate in candidates(op) if passes_predicate(op, candidate))


def no_kernel_error(ops: Sequence[Node]) -> NoKernelError:
    reasons: dict[int, str] = {}
    for op in ops:
        inputs, outputs = ([v.definition for v in side] for side in (op.operands, op.results))
        operands = _Operands(inputs, outputs, [v.is_constant for v in op.operands + op.results])
        has_hmx = op.machine.has_hmx
        faults = [
            f"{kernel.name}: {_mismatch(operands, kernel, has_hmx) or 'its predicate refuses'}"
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
    if value.is_constant:
        return MemLoc.DDR_ONLY
    is_large = stored_bytes(value.definition, layout) > settings.machine.tcm_bytes // 4
    return MemLoc.DDR_ONLY if is_large else MemLoc.TCM_ONLY


def _mismatch(operands: _Operands, kernel: Kernel, has_hmx: bool) -> str | None:
    if kernel.resources == Resource.HMX and not has_hmx:
        return "the machine has no HMX"
    problem = kernel.mismatch(operands.outputs, operands.inputs)
    return problem or (_beyond_hmx(operands, kernel) if kernel.resources == Resource.HMX else None)


def _beyond_hmx(operands: _Operands, kernel: Kernel) -> str | None:
    for role, given, signatures in (
        ("input", operands.inputs, kernel.input_signatures(len(operands.inputs))),
        ("output", operands.outputs, kernel.output_signatures(len(operands.outputs))),
    ):
        for at, (own, signature) in enumerate(zip(given, signatures, strict=True)):
            is_constant = role == "input" and operands.are_constant[at]
            is_parameter = is_constant and is_flat(signature.layout_for(own))
            if signature.mem_placement == MemLoc.DDR_ONLY and own.type.size and not is_parameter:
                return f"{role} {at} is DDR_ONLY, which on HMX only a flat constant can be"
    return None


def _candidate(operands: _Operands, position: int, kernel: Kernel) -> Candidate:
    inputs = kernel.input_signatures(len(operands.inputs))
    outputs = kernel.output_signatures(len(operands.outputs))
    if kernel.resources == Resource.HMX:
        inputs, outputs = list(map(_for_hmx, inputs)), list(map(_for_hmx, outputs))
    read = tuple(map(Signature.layout_for, inputs, operands.inputs))
    written = tuple(map(Signature.layout_for, outputs, operands.outputs))
    return Candidate(position, kernel, inputs, outputs, read, written, read + written)


def _for_hmx(signature: Signature) -> Signature:
    """HMX cannot reach DDR, so only what asks to stay there does: its parameters."""
    is_free = signature.mem_placement == MemLoc.DDR_OR_TCM
    return signature._replace(mem_placement=MemLoc.TCM_ONLY) if is_free else signature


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
