"""Finding each launch's kernel, and the tensors to call it with."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qcompiler.errors import BlobError, Error, PackageError
from qcompiler.qhpi import Array, Kernel, Signature, Tensor
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.bounds import check_program
from qcompiler.runtime.dataflow import describe_task, readers
from qcompiler.runtime.memory import Arenas, Workspace, allocate
from qcompiler.runtime.program import Launch, Memory, Program, Unit


class Operands(NamedTuple):
    """A kernel, with a launch's tensors."""

    kernel: Kernel
    outputs: list[Tensor]
    inputs: list[Tensor]


class _Match(NamedTuple):
    kernel: Kernel
    indirect_outputs: list[bool]
    indirect_inputs: list[bool]
    input_signatures: Sequence[Signature]


class Binder:
    """Checks a program, gives it memory, and binds its launches to kernels."""

    def __init__(
        self,
        program: Program,
        constants: Sequence[Array],
        registry: Registry,
        workspace: Workspace | None = None,
        kept: Mapping[int, Array] | None = None,
    ) -> None:
        """`kept` has the bytes for some inputs that are updated in place, by position."""
        check_program(program, constants)
        self.program = program
        apart: dict[int, Array] = {}
        for position, updated in updated_in_place(program, registry).items():
            edges = program.inputs[position], program.outputs[updated]
            given = (kept or {}).get(position)
            shared = allocate(program.buffers[edges[0]].size) if given is None else given
            apart |= dict.fromkeys(edges, shared)
        self.arenas = Arenas(program, constants, workspace or Workspace(), apart)
        self._registry = registry
        self._matches: dict[object, _Match] = {}
        # All that a signature asks of a format, so that tiles of every shape share one search.
        self._kinds = [
            (stored.type, stored.any_layout, len(stored.shape), math.prod(stored.shape) == 1)
            for stored in program.formats
        ]

    def operands(self, index: int, launch: Launch) -> Operands:
        try:
            return self._operands(launch)
        except BlobError as error:
            raise BlobError(f"{describe_task(self.program, index)}: {error}") from error

    def _operands(self, launch: Launch) -> Operands:
        output_formats = [self.program.buffers[buffer].format for buffer in launch.outputs]
        input_formats = [view.format for view in launch.inputs]
        kinds = map(self._kinds.__getitem__, output_formats + input_formats)
        key = (launch.op, launch.kernel, len(output_formats), *kinds)
        if (match := self._matches.get(key)) is None:
            match = self._match(launch.op, launch.kernel, output_formats, input_formats)
            self._matches[key] = match
        machine = self.program.machine
        # A blob of format 1 counts the main thread among the slices of an EXCLUSIVE kernel.
        is_former = (launch.unit, launch.slices) == (Unit.ALL, 1 + machine.hvx_threads)
        if launch.slices != (slices := match.kernel.slices(machine)) and not is_former:
            raise BlobError(
                f"it has {launch.slices} slices, and its kernel takes {slices}: "
                "compile the model again with this version of its package"
            )
        outputs = list(map(self.arenas.output, launch.outputs, match.indirect_outputs))
        inputs = list(map(self.arenas.input, launch.inputs, match.indirect_inputs))
        for tensor, signature in zip(inputs, match.input_signatures, strict=True):
            if any(tensor.padding) and (tensor.padding[-1] or not signature.allow_padding):
                raise BlobError(f"an input has the padding {tensor.padding}, which it cannot take")
        return Operands(match.kernel, outputs, inputs)

    def _match(
        self, op: str, name: str, output_formats: Sequence[int], input_formats: Sequence[int]
    ) -> _Match:
        outputs, inputs = self._unplaced(output_formats), self._unplaced(input_formats)
        kernel = self._registry.find_kernel(op, name, outputs, inputs)
        signatures = kernel.input_signatures(len(inputs))
        return _Match(
            kernel,
            _indirect(kernel.output_signatures(len(outputs)), outputs),
            _indirect(signatures, inputs),
            signatures,
        )

    def _unplaced(self, formats: Sequence[int]) -> list[Tensor]:
        geometries = [self.arenas.geometries[index] for index in formats]
        return [Tensor(geometry.definition, geometry.layout) for geometry in geometries]


def updated_in_place(program: Program, registry: Registry) -> dict[int, int]:
    """Pair the inputs and outputs, by position, that share their memory.

    Such an input's only reader is a source-destructive kernel that makes the output.
    """
    outputs = {buffer: position for position, buffer in enumerate(program.outputs)}
    makers = [t for t in program.tasks if isinstance(t, Launch) and t.outputs[0] in outputs]
    read_by, pairs = readers(program) if makers else [], {}
    for launch in (launch for launch in makers if launch.inputs and launch.op in registry.ops):
        view, made = launch.inputs[0], program.buffers[launch.outputs[0]]
        kernels = [k for k in registry.ops[launch.op].kernels if k.name == launch.kernel]
        if len(view.pieces) != 1 or not all(kernel.source_destructive for kernel in kernels):
            continue
        source = view.pieces[0].buffer
        record = program.buffers[source]
        is_alike = record.format == view.format and record.size == made.size > 0
        is_edge = source in program.inputs and made.memory == Memory.OUTPUT
        if is_alike and is_edge and len(read_by[source]) == 1:
            pairs[program.inputs.index(source)] = outputs[launch.outputs[0]]
    return pairs


def callback_error(program: Program, index: int, callback: str, error: Exception) -> Error:
    """Word the failure of a kernel's precomputation or cost function."""
    return PackageError(f"{describe_task(program, index)}: {callback} failed: {reason(error)}")


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _indirect(signatures: Sequence[Signature], tensors: Sequence[Tensor]) -> list[bool]:
    return [s.is_indirect(t.layout) for s, t in zip(signatures, tensors, strict=True)]
