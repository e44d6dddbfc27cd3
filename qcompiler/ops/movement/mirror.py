"""Padding with a reflection.

`q::QNN_MirrorPad` takes (x, parameter (before0, after0, before1, after1, ..., repeats the edge)).
It becomes `q::Mirror` (x, runs). Along each dimension, the result is three runs of the source's
indices, each given as (first, count): one falling, one rising and one falling.
"""

from collections.abc import Sequence
from itertools import accumulate, product

from qcompiler.ops.common import require
from qcompiler.ops.movement.index_map import Axis, IndexMap
from qcompiler.ops.movement.moves import Move, kernels_in_each_layout
from qcompiler.qhpi import Op, OpInfo, OpRef, Shape, Tensor

_STEPS = (-1, 1, -1)


def _runs(parameter: Shape) -> list[list[range]]:
    pairs = zip(parameter[::2], parameter[1::2], _STEPS * (len(parameter) // 6), strict=True)
    runs = [range(first, first + count * step, step) for first, count, step in pairs]
    return [runs[at : at + 3] for at in range(0, len(runs), 3)]


def _mirror(op: Op, source: OpRef, runs: list[list[range]]) -> Op:
    """Make the op that takes `runs`, from just the box of the source that they reach."""
    ends = [[end for run in three if run for end in (run[0], run[-1])] for three in runs]
    corner = tuple(map(min, ends))
    reach = tuple(max(indices) + 1 - min(indices) for indices in ends)
    pairs = zip(runs, corner, strict=True)
    numbers = (n for three, low in pairs for run in three for n in (run.start - low, len(run)))
    result = op.outputs[0].with_shape(tuple(sum(map(len, three)) for three in runs))
    return op.create(
        "q::Mirror", [source.slice(corner, reach), op.create_parameter(*numbers)], [result]
    )


def _rewrite(op: Op) -> Op:
    source, (*amounts, repeats_edge) = op.inputs[0], op.inputs[1].parameter
    require(len(amounts) == 2 * len(source.shape), "a pad needs two amounts a dimension")
    skipped, runs = int(not repeats_edge), []
    for size, before, after in zip(source.shape, amounts[::2], amounts[1::2], strict=True):
        last = size - 1 - skipped
        leading = range(skipped, skipped + before)[::-1]
        runs.append([leading, range(size), range(last, last - after, -1)])
    return _mirror(op, source, runs)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    cropped = []
    for three, at, size in zip(_runs(op.inputs[1].parameter), start, extent, strict=True):
        placed = zip(three, accumulate(map(len, three), initial=0), strict=False)
        cropped.append([run[max(at - to, 0) : max(at + size - to, 0)] for run, to in placed])
    return _mirror(op, op.inputs[0], cropped)


def _moves(output: Tensor, inputs: Sequence[Tensor]) -> list[Move]:
    source, parameter = inputs[0], inputs[1].parameter
    require(len(parameter) == 6 * len(source.shape), "a mirror needs three runs a dimension")
    choices = []
    for dim, three in enumerate(_runs(parameter)):
        placed = zip(three, accumulate(map(len, three), initial=0), strict=False)
        choices.append([(r.start, Axis.of((len(r), dim, r.step)), to) for r, to in placed if r])
    pieces = (zip(*piece, strict=True) for piece in product(*choices))
    return [Move(source, IndexMap(origin, axes), start) for origin, axes, start in pieces]


OPS = [
    OpInfo(
        "Mirror",
        kernels_in_each_layout("mirror", _moves, 1),
        inputs="x, runs",
        build_tile=_build_tile,
    ),
    OpInfo("QNN_MirrorPad", inputs="x, reflection", early_rewrite=_rewrite),
]
