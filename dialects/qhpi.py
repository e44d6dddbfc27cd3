"""The `qhpi` dialect: an open set of `package::Op` operations over quantized tensors.

%y = qhpi.op "q::QNN_Add"(%a, b %b) : !qhpi.tensor<1x8x8x32xquint8, 128, 0.05> loc("3:add")
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import I64, ArrayAttr, DenseArrayBase, IntegerAttr, StringAttr, i64
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from qcompiler.dialects.attributes import (
    BoxAttr,
    PackagesAttr,
    SourceRegionsAttr,
    TensorType,
    format_of,
    indices,
    shape_of,
    string,
    verify_inside,
)
from qcompiler.dialects.constants import ConstantAttr
from qcompiler.dialects.directives import Each, Values
from qcompiler.dialects.locations import locate, nodes_of
from qcompiler.dialects.verify import verify_definition_order
from qcompiler.qhpi import DEFAULT_PACKAGE, AnyLayout, Kernel, Layout, OpInfo, OutputDef
from qcompiler.qhpi.layouts import layout_name

REGIONS = "(`regions` `` $source_regions^)?"
RESULT = "attr-dict `:` type($result)"


class PartitionOp(IRDLOperation):
    """One partition. `inputs` and `outputs` are the source tensors at its edges."""

    subgraph = prop_def(IntegerAttr[I64])
    partition = prop_def(IntegerAttr[I64])
    inputs = prop_def(DenseArrayBase[I64])
    outputs = prop_def(DenseArrayBase[I64])
    body = region_def("single_block")
    assembly_format = (
        "`subgraph` $subgraph `partition` $partition `inputs` $inputs `outputs` $outputs "
        "attr-dict-with-keyword $body"
    )

    @property
    def edges(self) -> dict[str, Any]:
        return {
            "subgraph": self.subgraph.value.data,
            "partition": self.partition.value.data,
            "inputs": self.inputs.get_values(),
            "outputs": self.outputs.get_values(),
        }

    @staticmethod
    def properties_of(edges: dict[str, Any]) -> dict[str, Attribute]:
        return {
            **{name: IntegerAttr(edges[name], i64) for name in ("subgraph", "partition")},
            **{name: indices(edges[name]) for name in ("inputs", "outputs")},
        }

    def verify_body(self, inputs: int, outputs: int) -> None:
        verify_definition_order(self.body.block)
        for op in self.body.ops:
            if op.dialect_name() != self.dialect_name() and not isinstance(op, NoteOp):
                raise VerifyException(f"it cannot hold {locate(op)}")
        if (inputs, outputs) != (len(self.inputs), len(self.outputs)):
            raise VerifyException(f"its body has {inputs} inputs and {outputs} outputs")


@irdl_op_definition
class GraphOp(PartitionOp):
    name = "qhpi.graph"
    traits = traits_def(IsolatedFromAbove())

    def verify_(self) -> None:
        block = self.body.block
        if not isinstance(block.last_op, ReturnOp):
            raise VerifyException("it must end in qhpi.return")
        if not all(isinstance(argument.type, TensorType) for argument in block.args):
            raise VerifyException("its inputs must have the type !qhpi.tensor")
        self.verify_body(len(block.args), len(block.last_op.operands))


@irdl_op_definition
class NoteOp(IRDLOperation):
    """What a stage decided about a source node."""

    name = "qhpi.note"
    node = prop_def(IntegerAttr[I64])
    stage = prop_def(StringAttr)
    text = prop_def(StringAttr)
    assembly_format = "`node` $node $stage $text attr-dict"


@irdl_op_definition
class ConstantOp(IRDLOperation):
    """Its data is in row-major order, whatever layout it will be packed into."""

    name = "qhpi.constant"
    data = prop_def(ConstantAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    assembly_format = f"$data {RESULT}"

    def verify_(self) -> None:
        verify_constant(self.data, self.result)


@irdl_op_definition
class ShapeOp(IRDLOperation):
    name = "qhpi.shape"
    result = result_def(TensorType)
    traits = traits_def(Pure())
    assembly_format = RESULT


@irdl_op_definition
class SliceOp(IRDLOperation):
    name = "qhpi.slice"
    start = prop_def(DenseArrayBase[I64])
    source_regions = opt_prop_def(SourceRegionsAttr)
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    custom_directives = (Values,)
    assembly_format = f"custom<Values>($source, type($source)) `at` $start {REGIONS} {RESULT}"

    def verify_(self) -> None:
        _verify_moves(self)
        verify_inside(self.start.get_values(), shape_of(self.result), shape_of(self.source))


@irdl_op_definition
class ConcatOp(IRDLOperation):
    name = "qhpi.concat"
    axis = prop_def(IntegerAttr[I64])
    source_regions = opt_prop_def(SourceRegionsAttr)
    parts = var_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    custom_directives = (Values,)
    assembly_format = f"custom<Values>($parts, type($parts)) `axis` $axis {REGIONS} {RESULT}"

    def verify_(self) -> None:
        _verify_moves(self)
        axis, whole = self.axis.value.data, shape_of(self.result)
        shapes = [shape_of(part) for part in self.parts]
        if (
            not 0 <= axis < len(whole)
            or any(len(shape) != len(whole) for shape in shapes)
            or any(s[:axis] + s[axis + 1 :] != whole[:axis] + whole[axis + 1 :] for s in shapes)
            or sum(shape[axis] for shape in shapes) != whole[axis]
        ):
            raise VerifyException(f"{shapes} do not join into {whole} along axis {axis}")


class BoxesOp(IRDLOperation):
    """Its result is made of one box of each operand."""

    boxes = prop_def(ArrayAttr[BoxAttr])
    tiles = var_operand_def(TensorType)
    result = result_def(TensorType)
    custom_directives = (Each,)
    assembly_format = f"custom<Each>($tiles, type($tiles), $boxes) {RESULT}"

    def verify_(self) -> None:
        _verify_moves(self)
        boxes, whole = [box.data for box in self.boxes], shape_of(self.result)
        if len(boxes) != len(self.tiles):
            raise VerifyException("every operand needs a box")
        for tile, box in zip(self.tiles, boxes, strict=True):
            box.verify(shape_of(tile), whole)
        if sum(math.prod(box.extent) for box in boxes) != math.prod(whole):
            raise VerifyException(f"the boxes do not cover {whole}")


@irdl_op_definition
class ViewOp(BoxesOp):
    """Reads tiles where they lie."""

    name = "qhpi.view"
    traits = traits_def(Pure())


@irdl_op_definition
class CopyOp(BoxesOp):
    """Gathers tiles into a new buffer, in its result's layout and memory."""

    name = "qhpi.copy"
    traits = traits_def(Pure())


@irdl_op_definition
class PackageOp(IRDLOperation):
    """An op of a package. Its parameters are trailing constant inputs."""

    name = "qhpi.op"
    op = prop_def(StringAttr)
    labels = opt_prop_def(ArrayAttr[StringAttr])
    """For each input, its name in the op's `OpInfo`, or nothing."""
    prefers = opt_prop_def(StringAttr)
    """A kernel with the layouts that were chosen for it."""
    kernel = opt_prop_def(StringAttr)
    source_regions = opt_prop_def(SourceRegionsAttr)
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())
    custom_directives = (Each,)
    assembly_format = (
        "$op custom<Each>($inputs, type($inputs), $labels) (`prefers` $prefers^)? "
        f"(`kernel` $kernel^)? {REGIONS} attr-dict `:` type($outputs)"
    )

    def field(self, name: str) -> Any:
        """Return "op", "kernel" or "prefers" as a string, or "nodes" as a tuple of indices."""
        if name == "nodes":
            return nodes_of(self.location)
        return getattr(self.properties.get(name), "data", None)

    def verify_(self) -> None:
        inputs, outputs = ([*map(format_of, side)] for side in (self.inputs, self.outputs))
        if not outputs or not all(own.definition.nbytes for own in outputs):
            raise VerifyException("it needs results, and each of them needs elements")
        if self.source_regions:
            self.source_regions.verify_for(self.outputs)
        if self.kernel and any(own.layout == Layout.ANY for own in inputs + outputs):
            raise VerifyException("an op with a kernel needs a layout for every operand")
        info = verify_call(self, self.op.data, self.labels, len(inputs))
        if not (info and (chosen := self.kernel or self.prefers)):
            return
        if chosen.data not in (names := kernel_names(info)):
            raise VerifyException(f"{self.op.data} has no kernel {chosen}")
        kernel = info.kernels[names.index(chosen.data)]
        definitions = [own.definition for own in outputs]
        if problem := kernel.mismatch(definitions, [own.definition for own in inputs]):
            raise VerifyException(f"the kernel {chosen} does not match: {problem}")
        for own, given in zip(outputs, result_layouts(kernel, definitions), strict=True):
            if own.layout not in (given, Layout.ANY):
                layouts = f"{layout_name(given)}, not {layout_name(own.layout)}"
                raise VerifyException(f"the kernel {chosen} gives {layouts}")


@irdl_op_definition
class ReturnOp(IRDLOperation):
    name = "qhpi.return"
    outputs = var_operand_def(TensorType)
    traits = traits_def(IsTerminator())
    custom_directives = (Values,)
    assembly_format = "custom<Values>($outputs, type($outputs)) attr-dict"


@lru_cache(maxsize=1 << 10)
def kernel_names(info: OpInfo) -> list[str]:
    """Built-in kernels for different layouts share a name, so the later ones are numbered."""
    seen, names = Counter[str](), []
    for kernel in info.kernels:
        seen[name := kernel.name] += 1
        names.append(f"{name}#{seen[name]}" if seen[name] > 1 else name)
    return names


def result_layouts(kernel: Kernel, results: Sequence[OutputDef]) -> list[AnyLayout]:
    signatures = kernel.output_signatures(len(results))
    return [own.layout_for(result) for own, result in zip(signatures, results, strict=True)]


@lru_cache(maxsize=1 << 10)
def labels_for(info: OpInfo, count: int) -> ArrayAttr[StringAttr]:
    """The first input needs no label, nor does one that repeats the name before it."""
    names = info.input_names.of(count) if info.input_names else [""] * count
    return ArrayAttr(string(n if at and n != names[at - 1] else "") for at, n in enumerate(names))


def verify_call(
    op: Operation, name: str, labels: ArrayAttr[StringAttr] | None, count: int
) -> OpInfo | None:
    """Hold a use of a package's op against its `OpInfo`, which stock tools have only for `q`."""
    from qcompiler.ops import builtin_package

    if "::" not in name:
        raise VerifyException(f"{name!r} is not of the form package::Op")
    packages = getattr(op.get_toplevel_object(), "attributes", {}).get("qhpi.packages")
    registry = packages.data.registry if isinstance(packages, PackagesAttr) else None
    if registry is None and not name.startswith(f"{DEFAULT_PACKAGE}::"):
        return None
    if (info := (registry or builtin_package()).ops.get(name)) is None:
        raise VerifyException(f"no package offers an op called {name!r}")
    if names := info.input_names:
        if objection := names.objection(count):
            raise VerifyException(f"{name} {objection}")
        for at, (label, own) in enumerate(zip(labels or (), names.of(count), strict=False)):
            if label.data not in ("", own):
                raise VerifyException(f"input {at} of {name} is `{own}`, not `{label.data}`")
    return info


def verify_constant(data: ConstantAttr, result: SSAValue) -> None:
    values, definition = data.data.values, format_of(result).definition
    if not definition.type.size or (values.dtype, values.size) != (
        definition.type.dtype,
        definition.size,
    ):
        raise VerifyException(f"{values.size} values of {values.dtype} are no {result.type}")


def _verify_moves(op: Operation) -> None:
    if len({format_of(value).definition.type for value in (*op.operands, *op.results)}) > 1:
        raise VerifyException("it cannot change the element type")
    if isinstance(regions := op.properties.get("source_regions"), SourceRegionsAttr):
        regions.verify_for(op.results)


QHPI = Dialect(
    "qhpi",
    [GraphOp, NoteOp, ConstantOp, ShapeOp, SliceOp, ConcatOp, ViewOp, CopyOp, PackageOp, ReturnOp],
    [TensorType, BoxAttr, SourceRegionsAttr, ConstantAttr, PackagesAttr],
)
