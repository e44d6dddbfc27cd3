"""Seeded damage to blobs, with the checksum made right again."""

import struct
import warnings
from functools import cache

import msgspec
import numpy as np
import xxhash

import qcompiler as qc
from tests.fuzz.models import other_bytes, other_float, other_integer
from tests.fuzz.seeds import seed_models

_SETTINGS = ({"vtcm_mb": 0.25}, {"vtcm_mb": 1 / 32}, {"target": "gpu", "precision": "fp32"})
_PARAMETER_BYTES = 256
"""A constant of up to this size is likely to steer a kernel, rather than to feed it."""


@cache
def seed_blob(name, variant=0):
    with warnings.catch_warnings(action="ignore"):
        return qc.compile(seed_models()[name], runtime="qnn", **_SETTINGS[variant]).to_bytes()


def seed_blobs():
    return {name: seed_blob(name) for name in seed_models()}


def any_blob(rng, names):
    name = rng.choice(names)
    return name, seed_blob(name, rng.choice([0, 0, 1, 1, 2]))


def sealed(data):
    """Put the size in the header and the checksum right."""
    content = data[:16] + struct.pack("<Q", len(data)) + data[24:-8]
    return content + xxhash.xxh3_64_digest(content)


def opened(data):
    """Return what lies before a blob's index, and the index as lists and dicts."""
    (start,) = struct.unpack_from("<Q", data, 24)
    return bytearray(data[:start]), msgspec.msgpack.decode(data[start:-8])


def closed(body, index):
    return sealed(bytes(body) + msgspec.msgpack.encode(index) + bytes(8))


def programs_of(index):
    graphs = index["manifest"]["graphs"]
    return [partition["program"] for graph in graphs for partition in graph["partitions"]]


def damaged_blob(rng, data):
    body, index = opened(data)
    if rng.random() < 0.08:
        return sealed(bytes(body) + other_bytes(rng, data[len(body) :]))
    for mutation in rng.choices(_MUTATIONS, k=rng.choice([1, 1, 1, 2, 3])):
        if mutation is _field or not (programs := programs_of(index)):
            _field(rng, body, index, None)
            break  # The index may no longer have its form.
        mutation(rng, body, index, rng.choice(programs))
    return closed(body, index)


def _places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _places(value)


def _field(rng, body, index, _):
    parts = [
        [program[key]] if key == "machine" else program[key]
        for program in programs_of(index)
        for key in ("machine", "formats", "buffers", "tasks")
    ]
    places = list(_places(rng.choice([index, index, *filter(None, parts)])))
    owner, key = rng.choice(places)
    value = owner[key]
    if isinstance(value, bool):
        owner[key] = not value
    elif isinstance(value, int):
        owner[key] = rng.choice([other_integer(rng, value)] * 9 + [2**40 - 1, 2**63 - 1])
    elif isinstance(value, float):
        owner[key] = other_float(rng)
    elif isinstance(value, str):
        owner[key] = rng.choice(["", *(o[k] for o, k in _places(index) if isinstance(o[k], str))])
    elif isinstance(value, list) and value:
        owner[key] = rng.choice([[], value[1:], value[:-1], value + value[-1:], value[::-1]])
    else:
        owner[key] = rng.choice([None, 0, 1.0, {}, [0]])


def _parameter(rng, body, index, program):
    spans = index["constants"]
    small = [span for span in spans if span[1] <= _PARAMETER_BYTES]
    if not spans:
        return _format(rng, body, index, program)
    offset, size = rng.choice(rng.choice([small or spans] * 3 + [spans]))
    dtype = np.dtype(rng.choice(["i4"] * 6 + ["i8", "f4", "u1"]))
    if values := memoryview(body)[offset : offset + size - size % dtype.itemsize]:
        array = np.frombuffer(values, dtype)
        at = rng.randrange(array.size)
        new = other_float(rng) if dtype.kind == "f" else other_integer(rng, int(array[at]))
        array[at] = np.array(new).astype(dtype)


def _format(rng, body, index, program):
    """Change one operand's format within the bytes that it has, which the loader allows."""
    launches = [task for task in program["tasks"] if task[0] == "launch"]
    views = [view for task in launches for view in task[10]]
    owner, key = rng.choice([*((v, 0) for v in views), *((b, 3) for b in program["buffers"])])
    formats = program["formats"]
    element, shape, zero, step, layout = formats[owner[key]]
    donor, shape, way = rng.choice(formats), list(shape), rng.random()
    at = rng.randrange(len(shape) or 1)
    if way < 0.5 and shape:
        shape[at] = rng.choice([0, 1, shape[at] // 2, max(shape[at] - 1, 0), shape[at] + 1])
    elif way < 0.6:
        rng.shuffle(shape)
    elif way < 0.7:
        shape = rng.choice([shape[1:], [1, *shape], []])
    elif way < 0.8:
        zero, step = other_integer(rng, zero), rng.choice([step, other_float(rng)])
    elif way < 0.9:
        element = rng.choice([donor[0], rng.randrange(1, 10)])
    else:
        layout = rng.choice([donor[4], rng.randrange(12)])
    changed = [element, shape, zero, step, layout]
    if rng.random() < 0.4:
        formats[owner[key]] = changed
    else:
        owner[key] = len(formats)
        formats.append(changed)


def _launch(rng, body, index, program):
    """Give a launch another's kernel, or other operands."""
    launches = [task for task in program["tasks"] if task[0] == "launch"]
    if not launches:
        return _format(rng, body, index, program)
    task, other, way = rng.choice(launches), rng.choice(launches), rng.random()
    views = task[10]
    if way < 0.2 or not views or not other[10]:
        task[6:8] = other[6:8]
    elif way < 0.4:
        task[9] = [rng.randrange(len(program["buffers"])) for _ in task[9]]
    elif way < 0.8:
        views[rng.randrange(len(views))] = rng.choice(other[10])
    else:
        task[10] = rng.choice([views[:-1], [*views, rng.choice(views)]])


_MUTATIONS = (_field, _field, _field, _parameter, _parameter, _parameter, _format, _format, _launch)
