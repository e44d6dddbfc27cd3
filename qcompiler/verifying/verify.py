"""`verify`: compile a model, run it beside LiteRT, and compare every tensor."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from qcompiler.compiling.compiler import compile
from qcompiler.compiling.origin import SourceModel
from qcompiler.compiling.sources import AnyModel, as_file
from qcompiler.data.dataset import DATA_KEYS, Data, Source, inputs_of
from qcompiler.errors import InputError, OptionError
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.qhpi import Array
from qcompiler.running.context import Context
from qcompiler.running.tensors import Inputs
from qcompiler.tflite.reader import ModelSource
from qcompiler.verifying.compare import Comparison, compare
from qcompiler.verifying.remedies import find_remedy
from qcompiler.verifying.result import Verification
from qcompiler.verifying.samples import worst_sample

MIN_SNR_DB = 35.0


def verify(
    model: AnyModel,
    inputs: Inputs | None = None,
    *,
    data: Data | Source | None = None,
    seed: int = 0,
    signature: str | None = None,
    min_snr_db: float = MIN_SNR_DB,
    checked: bool = False,
    **options: Any,
) -> Verification:
    """Compare each tensor of a model with what LiteRT gives.

    Without `inputs`, they are drawn from `seed`. Integers must equal the reference kernels'.
    Floats, and quantized values that come after them, must reach `min_snr_db`. Indices must be
    right, but for near ties. With `data`, each sample is run and the worst is reported. The other
    keywords are those of `Data` and of `compile`.
    """
    settings = {name: options.pop(name) for name in DATA_KEYS if name in options}
    if (data is None and settings) or not (data is None or inputs is None):
        raise OptionError("give either inputs, or data with its settings")
    context, (file, _) = compile(model, **options), as_file(model)

    def check(given: Inputs | None) -> Verification:
        return verify_context(context, file, given, seed, signature, min_snr_db, checked)

    if data is None:
        return check(inputs)
    return worst_sample(check, Data.of(data, **settings), *inputs_of(context, signature))


def verify_context(
    context: Context,
    model: ModelSource,
    inputs: Inputs | None = None,
    seed: int = 0,
    signature: str | None = None,
    min_snr_db: float = MIN_SNR_DB,
    checked: bool = False,
) -> Verification:
    """`context` must have been compiled from `model`."""
    if not isinstance(seed, Integral) or seed < 0:
        raise OptionError(f"seed is {seed!r}: give a whole number, 0 or more")
    if not isinstance(min_snr_db, Real) or min_snr_db != min_snr_db:
        raise OptionError(f"min_snr_db is {min_snr_db!r}: give a number")
    given = _made_up(context, signature, seed) if inputs is None else inputs

    def check(compiled: Context, file: ModelSource = model) -> Comparison:
        return compare(compiled, file, given, signature, float(min_snr_db), checked, seed)

    found = check(context)
    remedy = repair = None
    if not found.result.ok and isinstance(origin := context._origin, SourceModel):
        remedy = find_remedy(context, model, origin.options, signature, found, check)
        if any(layer.inexact for layer in found.result.layers):
            from qcompiler.verifying.repairs import find_repair  # It imports xDSL.

            repair = find_repair(context, model, origin, given, signature, check)
    return replace(
        found.result,
        seed=int(seed) if inputs is None else None,
        remedy=remedy,
        repair=repair,
        obstacles=context.manifest.obstacles,
        miscomputed=context.manifest.miscomputed or (),
    )


def _made_up(context: Context, signature: str | None, seed: int) -> list[Array]:
    specs = context.signature_inputs(signature)
    for spec in specs:
        if spec.dtype.kind == "O":
            raise InputError(f"cannot make up values for input {spec.name!r}: supply inputs")
    return seeded_inputs(specs, seed)
