"""`docs/op-packages.md`: its code runs, and its built-in ops are as it says."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.authoring.findings import Mistake
from qcompiler.cli.main import main
from qcompiler.ops import builtin_package
from qcompiler.qhpi import Case, OpInfo, OpPackage
from tests.support.shared import ROOT

PAGE = (ROOT / "docs" / "op-packages.md").read_text()


@pytest.mark.skipif(not shutil.which("cc"), reason="the tutorial compiles a C file")
def test_every_block_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    names, printed = {}, ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "text":
            assert printed == code
        else:
            for program, *arguments in (shlex.split(line, True) for line in code.splitlines()):
                is_ours = program == "qcompiler"
                assert not (main(arguments) if is_ours else subprocess.call([program, *arguments]))
        printed = capsys.readouterr().out
    del sys.modules["pool"]
    with pytest.raises(qc.PackageError, match="needs the op package 'acme'"):
        qc.load("shapes.qctx")


def test_every_mistake_and_every_input_of_a_public_op_is_explained():
    assert not [mistake for mistake in Mistake if mistake not in PAGE]
    table = PAGE[PAGE.index("### Built-in ops") : PAGE.index("## Native calls")]
    public = [info for name, info in builtin_package().ops.items() if name.startswith("q::QNN_")]
    names = {name for info in public for name in re.findall(r"[a-z_]+", str(info.input_names))}
    assert names - {*re.findall(r"`([a-z_]+)`", table)} == {"parts"}


def floats(*values):
    return np.array(values, np.float32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=3, keepdims=True)


def blocks(x):
    return x.reshape(1, 2, 2, 3, 2, 4)


CLAMP, TWO_BY_TWO, POINT = np.array([-np.inf, 3], np.float16), (2, 2, 1, 0) * 2, (1, 1, 1, 0) * 2
W, BIAS = np.linspace(-1, 1, 12, dtype=np.float16).reshape(3, 4), floats(1, 2, 3)
# One op for each row of the table that takes parameters. A tuple is one, and an array a constant.
ROWS = {
    "Add": ([W[0], CLAMP], lambda x: np.minimum(x + W[0], 3)),
    "ReluMinMax": ([floats(-1), floats(2)], lambda x: x.clip(-1, 2)),
    "LeakyRelu": ([floats(0.5)], lambda x: np.maximum(x, x / 2)),
    "Conv2d": ([W[:, None, None], BIAS, CLAMP, POINT], lambda x: np.minimum(x @ W.T + BIAS, 3)),
    "DepthWiseConv2d": (
        [W[0], floats(1, 1, 1, 1), CLAMP, POINT, floats(1)],
        lambda x: np.minimum(x * W[0] + 1, 3),
    ),
    "FullyConnected": ([W, BIAS, CLAMP], lambda x: np.minimum(x @ W.T + BIAS, 3)),
    "MatMul": ([W.T], lambda x: x @ W.T),
    "PoolAvg2d": ([CLAMP, TWO_BY_TWO, (0,)], lambda x: np.minimum(blocks(x).mean((2, 4)), 3)),
    "ReduceSum": ([], lambda x: x.sum(2, keepdims=True)),
    "Argmax": ([(2,)], lambda x: x.argmax(2, keepdims=True)),
    "CumulativeSum": ([(1, 1, 0)], lambda x: x.cumsum(1) - x),
    "Softmax": ([floats(2)], lambda x: softmax(2 * x)),
    "L2Norm": ([(0,)], lambda x: x / np.linalg.norm(x, axis=3, keepdims=True)),
    "Lrn": ([floats(4, 1, 2, 0.5)], lambda x: x / np.sqrt(1 + 2 * (x * x).sum(3, keepdims=True))),
    "ResizeNearestNeighbor": ([(0, 0, 0)], lambda x: x.repeat(2, 1)),
    "Reshape": ([], blocks),
    "Transpose": ([(0, 3, 1, 2)], lambda x: x.transpose(0, 3, 1, 2)),
    "Tile": ([(1, 2, 1, 1)], lambda x: np.tile(x, (1, 2, 1, 1))),
    "SpaceToDepth": ([(2, 2)], lambda x: blocks(x).swapaxes(2, 3).reshape(1, 2, 3, 16)),
    "StridedSlice": ([(0, 1, 1, 1, 4, 2, 5, -1, -1, 0, 4, 1)], lambda x: x[:, 1::2, ::-1]),
    "Concat": ([(3,)], lambda x: x),
    "Pad": (
        [(0, 0, 1, 2, 0, 0, 0, 0), CLAMP[1:]],
        lambda x: np.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], constant_values=3),
    ),
    "MirrorPad": (
        [(0, 0, 1, 2, 0, 0, 0, 0, 1)],
        lambda x: np.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], "symmetric"),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_rewrite_creates_a_builtin_op_as_documented(name):
    extras, reference = ROWS[name]

    def rewrite(op):
        made = [
            op.create_parameter(*e) if type(e) is tuple else op.create_constant(e) for e in extras
        ]
        return op.create(f"q::QNN_{name}", [*op.inputs, *made], op.outputs)

    def cases(x):
        return [Case([x])] if x.type.is_float else []

    info = OpInfo("Op", early_rewrite=rewrite, reference=reference, cases=cases)
    assert qc.check_package(OpPackage("acme", [info]), shapes=[(1, 4, 6, 4)]).runs == {
        "acme::Op": 1
    }
