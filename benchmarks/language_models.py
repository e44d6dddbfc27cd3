"""Compiles the decoders of `decoders.py`, and holds their predicted rates against published ones.

python benchmarks/language_models.py ../shared/zoo/llm.csv
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from decoders import DECODERS, PREFILL_TOKENS, write_decoder
from measure import milliseconds, print_table

import qcompiler as qc

_ONE_BILLION = "llama_v3_2_1b_instruct"
_TOLERANCE = 0.25


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("published", type=Path, help="the CSV file of AI Hub's measurements")
    parser.add_argument("--models", nargs="+", choices=DECODERS, default=list(DECODERS))
    parser.add_argument("--target", default="sm8750")
    parser.add_argument("--context", type=int, default=4096, help="the tokens of the KV cache")
    arguments = parser.parse_args()
    with arguments.published.open(newline="") as file:
        wanted = ("w4a16", arguments.target, str(arguments.context))
        rows = csv.DictReader(file)
        published = [
            r for r in rows if (r["precision"], r["target"], r["context_length"]) == wanted
        ]
    compiles, rates = [], []
    with tempfile.TemporaryDirectory() as scratch:

        def build(label, size):
            model, blob = Path(scratch, "model.tflite"), Path(scratch, "model.qctx")
            write_decoder(model, size, arguments.context)
            *times, peak = _compile(model, blob, arguments.target)
            sizes = (model.stat().st_size, blob.stat().st_size, peak)
            seconds = [f"{own:.1f} s" for own in times]
            compiles.append([label, *seconds, *(f"{n / 1e6:,.0f} MB" for n in sizes)])
            return qc.load(blob)

        for name in arguments.models:
            context = build(name, DECODERS[name])
            own = [row for row in published if row["model"] == name]
            rates.append([name, *_rates(context, own)])
            if name == _ONE_BILLION:
                _time_host(context)
                for layers in (2, 20):
                    build(f"the same, with {layers} layers", DECODERS[name]._replace(layers=layers))
    header = ["Model", "Time", "CPU time", "File", "Blob", "Peak private memory"]
    print_table("Compiles", header, compiles)
    header = [
        "Model",
        *(h for kind in ("Decode", "Prefill") for h in (kind, "Published", "Agrees")),
    ]
    print_table(f"Tokens per second on {arguments.target}", header, rates)


def _compile(model, blob, target):
    """Return the time and CPU time of `qcompiler compile`, and its peak memory outside files."""
    flags = ["-o", blob, "--runtime", "qnn", "--target", target, "--strict"]
    start, used, peak = time.perf_counter(), _child_seconds(), 0
    command = [sys.executable, "-m", "qcompiler", "compile", model, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            peak = max([peak, *(1024 * int(n.split()[1]) for n in lines if "RssAnon" in n)])
            time.sleep(0.02)
    if child.returncode:
        sys.exit("the compile failed")
    return time.perf_counter() - start, _child_seconds() - used, peak


def _child_seconds():
    return os.times().children_user + os.times().children_system


def _rates(context, published):
    """A rate agrees if it is within 25% of a runtime's, or between the two."""
    for signature, tokens, column in (
        ("decode", 1, "tokens_per_s"),
        ("prefill", PREFILL_TOKENS, "prefill_tokens_per_s"),
    ):
        rate = 1e3 * tokens / context.signature_summary(signature).latency_ms
        seen = sorted(float(row[column]) for row in published)
        agrees = seen and (1 - _TOLERANCE) * seen[0] <= rate <= (1 + _TOLERANCE) * seen[-1]
        yield from (
            f"{rate:,.1f}",
            " and ".join(f"{n:,.1f}" for n in seen),
            "yes" if agrees else "no",
        )


def _time_host(context):
    """Decode on one thread, beside one pass over as many bytes as the weights take."""
    context.keep()
    specs = context.signature_inputs("decode")
    inputs = {s.name: np.ones(s.shape, s.dtype) for s in specs if "kv_cache" not in s.name}
    weights = np.ones(_weight_bytes(DECODERS[_ONE_BILLION]) // 8, np.uint64)
    functions = partial(context.run, inputs, signature="decode", threads=1), weights.max
    token, one_pass = np.min([[*map(_cpu_seconds, functions)] for _ in range(15)], axis=0)
    row = [_ONE_BILLION, milliseconds(token), milliseconds(one_pass), f"{token / one_pass:.2f}"]
    print_table("Decoding on the host", ["Model", "A token", "One pass", "Ratio"], [row])


def _cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def _weight_bytes(size):
    attention = 2 * (size.heads + size.kv_heads) * size.head
    return (size.layers * (attention + 3 * size.hidden) + size.vocabulary) * size.width // 2


if __name__ == "__main__":
    main()
