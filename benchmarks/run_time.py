"""How long a run takes, beside LiteRT's kernels."""

from functools import partial

from ai_edge_litert.interpreter import Interpreter, OpResolverType
from measure import best_of, mean, milliseconds, print_table, seconds

import qcompiler as qc
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.tflite.reader import read_model


def inputs_of(path):
    return seeded_inputs(read_model(path).subgraphs[0], 0)


def litert(path, resolver):
    """Return a function that runs a model on one thread."""
    kernels = OpResolverType[resolver]
    interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs_of(path), strict=True):
        interpreter.set_tensor(details["index"], array)
    return interpreter.invoke


def integer_models(paths):
    rows, ratios = [], []
    for path in paths:
        context, inputs = qc.compile(path), inputs_of(path)
        plain = qc.load(context.to_bytes(), instruction_set="portable")
        one, two, xnnpack = best_of(
            partial(context.run, inputs, threads=1),
            partial(context.run, inputs, threads=2),
            litert(path, "BUILTIN"),
            budget=4,
        )
        portable, reference = best_of(
            partial(plain.run, inputs, threads=1), litert(path, "BUILTIN_REF")
        )
        ratios.append((one / xnnpack, one / two, reference / one, reference / portable))
        times = map(milliseconds, (one, two, portable, xnnpack, reference))
        rows.append([path.stem, *times, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    rows.append(["geometric mean", *[""] * 5, *map(mean, zip(*ratios, strict=True))])
    rows.append(["goal", *[""] * 5, "≤ 2, none over 4", "≥ 1.4 (ResNet-50)", "≥ 15", "≥ 5"])
    header = ["Model", "1 thread", "2 threads", "Portable C", "XNNPACK", "Reference"]
    header += [
        "1 thread / XNNPACK",
        "1 / 2 threads",
        "Reference / 1 thread",
        "Reference / portable",
    ]
    print_table("Running", header, rows)


def other_models(paths):
    rows = []
    for path in paths:
        run = partial(qc.compile(path).run, inputs_of(path), threads=1)
        own, xnnpack = best_of(run, litert(path, "BUILTIN"))
        rows.append([path.stem, milliseconds(own), milliseconds(xnnpack), f"{own / xnnpack:.2f}"])
    rows.append(["goal", "", "", "≤ 4"])
    print_table("Running floats and attention", ["Model", "1 thread", "XNNPACK", "Ratio"], rows)


def loading(paths, scratch):
    rows, blob = [], scratch / "model.qctx"
    for path in paths:
        qc.compile(path).save(blob)
        inputs, rounds = inputs_of(path), []
        compiled, loaded = best_of(partial(qc.compile, path), partial(qc.load, blob), budget=1)
        for _ in range(3):
            run = partial(qc.load(blob).run, inputs, threads=1)
            rounds.append((seconds(run), seconds(run)))
        first, later = map(min, zip(*rounds, strict=True))
        bound = loaded + first - later
        times = map(milliseconds, (compiled, loaded, bound))
        rows.append([path.stem, *times, f"{loaded / compiled:.3f}", f"{bound / compiled:.3f}"])
    rows.append(["goal", "", "", "", "≤ 0.1 (ResNet-50)"])
    header = ["Model", "`qc.compile`", "`qc.load`", "Load and bind", "Load / compile"]
    print_table("Loading", [*header, "Load and bind / compile"], rows)
