"""What a compile made of a model."""

import re

import pytest

import qcompiler as qc
from qcompiler.runtime.blob import read_blob
from qcompiler.runtime.program import Launch


def ops_of(context):
    """Return the names of the ops that a context launches."""
    graphs = read_blob(context.to_bytes()).manifest.graphs
    tasks = (task for g in graphs for part in g.partitions for task in part.program.tasks)
    return {task.op for task in tasks if isinstance(task, Launch)}


def assert_refused(model, text, **options):
    """A strict compile must fail, with `text` in its message."""
    with pytest.raises(qc.Error, match=re.escape(text)):
        qc.compile(model, strict=True, **{"runtime": "qnn"} | options)
