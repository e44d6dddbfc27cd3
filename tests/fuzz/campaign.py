"""Numbered mutations, each of which must end in a result or in a `qc.Error`.

    python -m tests.fuzz.campaign {models,exports,bundles,blobs} START STOP

prints a line for each. They run in a forked worker, so that a crash or a hang is a line too.
With one number, that mutation runs in this process and shows its traceback.
"""

import math
import mmap
import os
import random
import signal
import sys
import traceback
import warnings

import numpy as np

import qcompiler as qc
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.report.text import printable
from qcompiler.runtime.executor import instruction_sets
from qcompiler.runtime.manifest import needs_litert
from qcompiler.tflite.reader import read_model
from tests.fuzz.blobs import any_blob, damaged_blob
from tests.fuzz.bundles import damaged_bundle, seed_bundles
from tests.fuzz.models import damaged_model
from tests.fuzz.sanitizer import confine_kernels
from tests.fuzz.seeds import seed_models

SOUND = ("ran", "summarized", "refused")
CPU_SECONDS = 300
"""Beyond this it counts as hung. A valid model near the limit on tiles compiles for minutes."""
MOST_ELEMENTS = 1 << 22
"""Damage may leave a valid model with far larger tensors. It is compiled, and not run."""
_OPTIONS = (
    {},  # Many seeds store no shapes for their results, which litert leaves to the CPU.
    *[{"runtime": "qnn"}] * 3,
    *[{"runtime": "qnn", "vtcm_mb": 1 / 16}] * 2,
    {"target": "sm8250"},
    {"target": "gpu", "precision": "fp32"},
)


def try_model(rng):
    name, model = rng.choice(list(seed_models().items()))
    yield name
    try:
        context = qc.compile(damaged_model(rng, model), **rng.choice(_OPTIONS))
    except (qc.ModelError, qc.UnsupportedError) as error:  # Any other would blame the compiler.
        yield f"refused {error}"
    context = qc.load(context.to_bytes(), instruction_set=_instruction_set(rng))
    try:
        yield _use(context, rng)
    except qc.ExecutionError as error:  # Such as an index that is out of range.
        yield f"refused {error}"


def try_export(rng):
    """What exports must import again, and `optimize` must cope with it."""
    name, model = rng.choice(list(seed_models().items()))
    yield name
    try:
        exported = qc.export_tflite(qc.import_model(damaged := damaged_model(rng, model)))
    except qc.ModelError as error:
        yield f"refused {error}"
    qc.import_model(exported)
    tensors = (tensor for graph in read_model(damaged).subgraphs for tensor in graph.tensors)
    if any(math.prod(tensor.shape) > MOST_ELEMENTS for tensor in tensors):
        yield "summarized"
    try:
        result = qc.optimize(damaged, allow=rng.choice([[], ["rounding", "interface"]]))
    except (qc.ModelError, qc.UnsupportedError, qc.InputError) as error:
        yield f"refused {error}"
    qc.import_model(result.model)
    yield "ran"


def try_bundle(rng):
    name, bundle = rng.choice(list(seed_bundles().items()))
    yield name
    try:
        members = qc.read_bundle(damaged := damaged_bundle(rng, bundle))
        models = [member.read() for member in members.values() if member.is_model]
        context = qc.compile(rng.choice(models) if models[1:] else damaged, runtime="qnn")
    except (qc.ModelError, qc.UnsupportedError) as error:
        yield f"refused {error}"
    yield _use(context, rng)


def try_blob(rng):
    name, blob = any_blob(rng, list(seed_models()))
    yield name
    try:
        context = qc.load(damaged_blob(rng, blob), instruction_set=_instruction_set(rng))
        yield _use(context, rng)
    except qc.Error as error:
        yield f"refused {error}"


def _instruction_set(rng):
    available = instruction_sets()
    return available[int(rng.random() ** 2 * len(available))]


def _use(context, rng):
    str(context.summary)
    graph, specs = context.manifest.graphs[0], context.inputs + context.outputs
    formats = [stored for part in graph.partitions for stored in part.program.formats]
    if (
        needs_litert(graph)
        or any(spec.dtype.kind == "O" for spec in specs)
        or any(math.prod(item.shape) > MOST_ELEMENTS for item in specs + formats)
    ):
        return "summarized"
    inputs = seeded_inputs(context.inputs)
    context.run(inputs, threads=1, checked=rng.random() < 0.25)
    if rng.random() < 0.25 and all(math.prod(t.shape) <= MOST_ELEMENTS for t in graph.tensors):
        context.inner_tensors(inputs)
    return "ran"


def attempt(kind, number):
    """Yield the name of a mutation's seed, and then what came of it."""
    tries = {"models": try_model, "exports": try_export, "bundles": try_bundle, "blobs": try_blob}
    return tries[kind](random.Random(f"{kind} {number}"))


def _work(kind, numbers, progress):
    for number in numbers:
        progress[0] = number
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # It ends the process, even within C.
        steps = attempt(kind, number)
        name = next(steps)
        try:
            outcome = next(steps)
        except Exception as error:
            cause = error.__cause__ or error
            frame = traceback.extract_tb(cause.__traceback__)[-1]
            outcome = f"raised {frame.name}:{frame.lineno} {type(error).__name__}: {error}"
        print(number, name, printable(outcome)[:300], flush=True)


def campaign(kind, start, stop):
    progress = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    next(try_blob(random.Random(0)))  # Workers inherit the seeds and the imports.
    while start < stop:
        if not (worker := os.fork()):
            _work(kind, range(start, stop), progress)
            sys.exit()
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        if not status:
            return
        name = next(attempt(kind, last := int(progress[0])))
        print(last, name, "hung" if status == -signal.SIGPROF else f"crashed {status}", flush=True)
        start = last + 1


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    warnings.simplefilter("ignore", UserWarning)
    confine_kernels()
    kind, start, *stop = sys.argv[1], *map(int, sys.argv[2:])
    if stop:
        campaign(kind, start, *stop)
    else:
        steps = attempt(kind, start)
        print(next(steps), flush=True)
        print(next(steps))
