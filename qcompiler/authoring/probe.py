"""Runs each launch of a package again with other bytes in its outputs, and in its inputs' padding.

A sound kernel gives the same results every time.
"""

from collections.abc import Sequence

import numpy as np

from qcompiler.authoring.findings import Fault, Mistake
from qcompiler.errors import ExecutionError
from qcompiler.qhpi import Array, Tensor
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.binding import Binder, Operands
from qcompiler.runtime.launches import BoundLaunch
from qcompiler.runtime.memory import Arenas, address_of
from qcompiler.runtime.program import Launch, Program
from qcompiler.runtime.transfers import BoundTransfer

_CLEAR, _SET = 0x00, 0xFF
_SRM_CONTEXT = 1


def probe(
    program: Program,
    constants: Sequence[Array],
    registry: Registry,
    inputs: Sequence[Array],
    package: str,
    instruction_set: str,
) -> None:
    """Raise a Fault for a result that is never written, or that depends on padding."""
    binder = Binder(program, constants, registry)
    tasks: list[BoundLaunch | BoundTransfer | _Probed] = []
    for index, task in enumerate(program.tasks):
        if not isinstance(task, Launch):
            tasks.append(BoundTransfer(task, binder.arenas))
            continue
        operands = binder.operands(index, task)
        launch = BoundLaunch(program, index, operands, instruction_set)
        is_own = task.op.partition("::")[0] == package
        tasks.append(_Probed(launch, operands, binder.arenas) if is_own else launch)
    for buffer, values in zip(program.inputs, inputs, strict=True):
        binder.arenas.bytes_of(buffer)[:] = values.reshape(-1).view(np.uint8)
    for bound in tasks:
        bound.run(_SRM_CONTEXT)


class _Probed:
    def __init__(self, launch: BoundLaunch, operands: Operands, arenas: Arenas) -> None:
        self._launch = launch
        self._kernel, self._outputs, self._inputs = operands
        self._arenas = arenas

    def run(self, srm_context: int) -> None:
        # A halo's padding is a neighbour's data, which must be put back.
        saved = [
            (t, whole, whole.read_bits().copy()) for t in self._inputs if (whole := self._whole(t))
        ]
        values = [tensor.read_bits().copy() for tensor, _, _ in saved]

        def results(output_byte: int, padding_byte: int) -> list[Array]:
            for _, whole, _ in saved:
                whole.write(_filled(whole, padding_byte))
            for (tensor, whole, _), own in zip(saved, values, strict=True):
                whole.write(own, tensor.padding)
            for output in self._outputs:
                output.write(_filled(output, output_byte))
            self._launch.run(srm_context)
            return [output.read_bits().copy() for output in self._outputs]

        plain = results(_CLEAR, _CLEAR)
        if place := _first_change(plain, results(_SET, _CLEAR)):
            problem = f"kernel {self._kernel.name} leaves {place} as it was, or reads it first"
            raise Fault(Mistake.NEVER_WRITTEN, problem)
        if saved:
            padded = ", ".join(f"{t.shape} in blocks of {t.padded_shape}" for t, _, _ in saved)
            heading = f"with other bytes in the padding of {padded}, kernel {self._kernel.name}"
            try:
                place = _first_change(plain, results(_CLEAR, _SET))
            except ExecutionError as error:
                raise Fault(Mistake.PADDING_RELIED_ON, f"{heading} fails") from error.__cause__
            if place:
                raise Fault(Mistake.PADDING_RELIED_ON, f"{heading} changes {place}")
        for _, whole, before in saved:
            whole.write(before)

    def _whole(self, tensor: Tensor) -> Tensor | None:
        """Return a writable tensor over all of an input's blocks, if they hold padding."""
        if tensor.padded_shape == tensor.shape:
            return None
        addresses = tensor.block_addresses if tensor.is_indirect else np.array(tensor.address)
        for area in self._arenas.areas.values():
            offsets = addresses - address_of(area)
            if 0 <= offsets.min() < area.size:
                return Tensor(
                    tensor.definition.with_shape(tensor.padded_shape),
                    tensor.layout,
                    indirect=tensor.is_indirect,
                    memory=area,
                    offset=0 if tensor.is_indirect else int(offsets),
                    block_offsets=offsets if tensor.is_indirect else None,
                )
        return None  # A constant in the blob.


def _filled(tensor: Tensor, byte: int) -> Array:
    return np.full(tensor.type.size, byte, np.uint8).view(tensor.dtype).reshape(())


def _first_change(before: Sequence[Array], after: Sequence[Array]) -> str | None:
    for position, (old, new) in enumerate(zip(before, after, strict=True)):
        bits = f"u{old.itemsize}"
        if changed := np.argwhere(old.view(bits) != new.view(bits))[:1].tolist():
            return f"element {tuple(changed[0])} of output {position} {list(old.shape)}"
    return None
