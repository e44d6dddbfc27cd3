"""An open compiler from TFLite to a model of Qualcomm's Hexagon NPU.

    context = qcompiler.compile("model.tflite")
    outputs = context.run([image])

Names are imported on first use, so that loading a blob never pays for the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcompiler.errors import (
    BlobError,
    CheckError,
    DoesNotFitError,
    Error,
    ExecutionError,
    FallbackWarning,
    InexactWarning,
    InputError,
    ModelError,
    NoKernelError,
    OptionError,
    OutputError,
    PackageError,
    PlanError,
    UnsupportedError,
)
from qcompiler.version import __version__

if TYPE_CHECKING:
    from qcompiler.authoring.check import check_package
    from qcompiler.authoring.findings import CheckReport
    from qcompiler.compiling.compiler import compile
    from qcompiler.compiling.modules import export_tflite, import_model
    from qcompiler.compiling.sweeps import sweep
    from qcompiler.data.dataset import Data
    from qcompiler.evaluating.evaluate import evaluate
    from qcompiler.evaluating.gate import CheckResult, check
    from qcompiler.evaluating.recipe import Recipe
    from qcompiler.evaluating.result import Evaluation
    from qcompiler.evaluating.search import find_recipe
    from qcompiler.optimizing.optimize import optimize
    from qcompiler.optimizing.result import Optimization
    from qcompiler.report.comparison import compare
    from qcompiler.report.figures import Blocker, Fallback, InexactOutput
    from qcompiler.report.layouts import draw_layout
    from qcompiler.report.records import Records
    from qcompiler.report.summary import Summary
    from qcompiler.report.views import Report
    from qcompiler.running.context import Context, load
    from qcompiler.running.inner import InnerTensor
    from qcompiler.running.tensors import Quantization, TensorSpec
    from qcompiler.tflite.reader import read_bundle
    from qcompiler.verifying.result import Verification
    from qcompiler.verifying.verify import verify

__all__ = [
    "BlobError",
    "Blocker",
    "CheckError",
    "CheckReport",
    "CheckResult",
    "Context",
    "Data",
    "DoesNotFitError",
    "Error",
    "Evaluation",
    "ExecutionError",
    "Fallback",
    "FallbackWarning",
    "InexactOutput",
    "InexactWarning",
    "InnerTensor",
    "InputError",
    "ModelError",
    "NoKernelError",
    "Optimization",
    "OptionError",
    "OutputError",
    "PackageError",
    "PlanError",
    "Quantization",
    "Recipe",
    "Records",
    "Report",
    "Summary",
    "TensorSpec",
    "UnsupportedError",
    "Verification",
    "__version__",
    "check",
    "check_package",
    "compare",
    "compile",
    "draw_layout",
    "evaluate",
    "export_tflite",
    "find_recipe",
    "import_model",
    "load",
    "optimize",
    "read_bundle",
    "sweep",
    "verify",
]

_MODULES = {
    "check_package": "authoring.check",
    "compile": "compiling.compiler",
    "export_tflite": "compiling.modules",
    "import_model": "compiling.modules",
    "CheckReport": "authoring.findings",
    "Data": "data.dataset",
    "evaluate": "evaluating.evaluate",
    "Evaluation": "evaluating.result",
    "find_recipe": "evaluating.search",
    "Recipe": "evaluating.recipe",
    "check": "evaluating.gate",
    "CheckResult": "evaluating.gate",
    "Blocker": "report.figures",
    "Fallback": "report.figures",
    "InexactOutput": "report.figures",
    "Quantization": "running.tensors",
    "Records": "report.records",
    "Context": "running.context",
    "load": "running.context",
    "compare": "report.comparison",
    "draw_layout": "report.layouts",
    "Report": "report.views",
    "Summary": "report.summary",
    "optimize": "optimizing.optimize",
    "Optimization": "optimizing.result",
    "read_bundle": "tflite.reader",
    "sweep": "compiling.sweeps",
    "TensorSpec": "running.tensors",
    "InnerTensor": "running.inner",
    "Verification": "verifying.result",
    "verify": "verifying.verify",
}


def __getattr__(name: str) -> Any:
    if name in ("delegate", "qhpi", "targets", "tfl"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
