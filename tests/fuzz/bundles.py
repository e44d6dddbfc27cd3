"""Seeded damage to bundles, aimed at their headers and directories."""

import re
import zipfile
from functools import cache

from tests.fuzz.models import other_bytes, other_integer
from tests.support.bundles import MODEL, TOKENIZER, litertlm, task
from tests.support.reports import one_convolution


@cache
def seed_bundles():
    model = one_convolution((1, 2, 2, 4), 4)
    files = {"METADATA": b"metadata", "é.tflite": model}
    return {
        "litertlm": litertlm((TOKENIZER, None, b"words"), (MODEL, "decoder", model)),
        "litertlm_of_two": litertlm((MODEL, "a", model), (MODEL, "b", model)),
        "task": task(files),
        "task_in_task": task({"inner.task": task(files), "other": model}),
        "deflated": task(files, b"", zipfile.ZIP_DEFLATED),
    }


def damaged_bundle(rng, data):
    if rng.random() < 0.2:
        return other_bytes(rng, data)
    records = [(found.start(), 48) for found in re.finditer(b"PK[\1\3\5]", data)] or [(0, 256)]
    damaged = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        start, length = rng.choice(records)
        size = rng.choice([1, 2, 4, 8])
        at = min(start + rng.randrange(length) // size * size, len(data) - size)
        new = other_integer(rng, int.from_bytes(data[at : at + size], "little") % 2**31)
        damaged[at : at + size] = (new % 256**size).to_bytes(size, "little")
    return bytes(damaged)
