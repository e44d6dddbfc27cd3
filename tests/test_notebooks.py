"""The notebooks in `examples/` run from top to bottom."""

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from tests.support.shared import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("choose_a_quantization", "'ready for the phone': True"),
        ("compile_and_cache", "'ring'"),
        ("follow_a_convolution", "q::HmxConv"),
        ("rewrite_a_model", "'ring'"),
        ("write_an_op_package", "acme::Add"),
    ],
)
def test_a_notebook_runs(name, shown):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "stored outputs go stale"
    # With no folders to search, the kernel is this very Python.
    manager = AsyncKernelManager()
    manager.kernel_spec_manager.kernel_dirs = []
    NotebookClient(notebook, manager, timeout=300).execute(cwd=EXAMPLES, cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    # IPython reports a display that raises as an output, and goes on.
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert any(shown in output.get("data", {}).get("text/plain", "") for output in outputs)
