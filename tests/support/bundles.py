"""Packs bundles, and a small decoder to put in them."""

import io
import struct
import zipfile

import flatbuffers
import numpy as np

from tests.support.models import ModelBuilder

MODEL, TOKENIZER = 3, 6
CACHE_LENGTH, CHUNK, VOCABULARY, WIDTH = 14, 4, 24, 16


def task(files, padding=b"\0\0", compression=zipfile.ZIP_STORED):
    (stream := io.BytesIO()).write(padding)
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def litertlm(*sections, block=1024):
    """Each section is its type, its `model_type` or None, and its content."""
    builder, body, tables = flatbuffers.Builder(), b"", []
    for kind, name, content in sections:
        items = []
        if name:
            value = _table(builder, builder.CreateString(name))
            items = [_table(builder, builder.CreateString("model_type"), ("Uint8", 9), value)]
        ends = [("Uint64", block + len(body) + size) for size in (0, len(content))]
        tables.append(_table(builder, _vector(builder, items), *ends, ("Uint8", kind)))
        body += content + bytes(-len(content) % block)
    builder.Finish(_table(builder, 0, _table(builder, _vector(builder, tables))))
    header = bytes(builder.Output())
    return (struct.pack("<8s3I4xQ", b"LITERTLM", 1, 7, 0, 32 + len(header)) + header).ljust(
        block, b"\0"
    ) + body


def _table(builder, *fields):
    builder.StartObject(len(fields))
    for slot, field in enumerate(fields):
        kind, value = field if isinstance(field, tuple) else ("UOffsetTRelative", field)
        getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
    return builder.EndObject()


def _vector(builder, tables):
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return builder.EndVector()


def decoder():
    """Each token attends to the embeddings so far. Names and forms are the exporter's."""
    table, head = np.random.default_rng(0).normal(size=(2, VOCABULARY, WIDTH)).astype("f")
    main, shape = ModelBuilder(), (1, 1, CACHE_LENGTH, WIDTH)
    for m, count in ((main, CHUNK), (main.subgraph(), 1)):
        inputs = {"tokens": m.input((1, count), "int32"), "input_pos": m.input((count,), "int32")}
        inputs |= {"mask": m.input((1, 1, count, CACHE_LENGTH)), "kv_cache": m.input(shape)}
        tokens, positions, mask, cache = inputs.values()
        rows = m.op("GATHER", [m.constant(table), tokens], m.tensor((1, count, WIDTH)))
        rows = m.op(
            "RESHAPE", [rows, m.constant([1, 1, count, -1])], m.tensor((1, 1, count, WIDTH))
        )
        first = m.op("SLICE", [positions, m.constant([0]), m.constant([1])], m.tensor([1], "int32"))
        start = [m.constant([0, 0]), first, m.constant([0])]
        start = m.op("CONCATENATION", start, m.tensor((4,), "int32"))
        outputs = {"kv_cache": m.op("DYNAMIC_UPDATE_SLICE", [cache, rows, start], m.tensor(shape))}
        if count == 1:
            cache, scores = outputs["kv_cache"], (1, 1, 1, CACHE_LENGTH)
            x = m.op("BATCH_MATMUL", [rows, cache], m.tensor(scores), adj_y=True)
            x = m.op("MUL", [x, m.constant(np.float32([0.1]))], m.tensor(scores))
            x = m.op("SOFTMAX", [m.op("ADD", [x, mask], m.tensor(scores))], m.tensor(scores))
            x = m.op("BATCH_MATMUL", [x, cache], m.tensor((1, 1, 1, WIDTH)))
            operands = [x, m.constant(head), None]
            outputs["logits"] = m.op("FULLY_CONNECTED", operands, m.tensor((1, VOCABULARY)))
        m.set_outputs([*outputs.values()])
        m.signature("decode" if count == 1 else f"prefill_{count}", inputs, outputs)
    return main.build()
