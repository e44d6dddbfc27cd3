"""The context blob: a header, constants, a remainder, an index and a checksum.

`docs/formats.md` describes the bytes.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from qcompiler.errors import BlobError
from qcompiler.files import save, user_path
from qcompiler.kinds import BLOB, kind_of
from qcompiler.qhpi import Array
from qcompiler.runtime.bounds import check_manifest
from qcompiler.runtime.manifest import Manifest
from qcompiler.runtime.mapping import CHECKSUM_BYTES, MappedFile, WatchedFile, checksum
from qcompiler.runtime.memory import allocate
from qcompiler.runtime.migration import from_format_1
from qcompiler.runtime.program import DDR_ALIGNMENT, Count
from qcompiler.runtime.sections import sections_of

MAGIC = b"QCONTEXT"
FORMAT_VERSION = 2

_HEADER = struct.Struct("<8sQQQ")  # Magic, version, the file's size, the index's offset.
_REMEDY = "compile the model again"


class Blob(msgspec.Struct, frozen=True, eq=False):
    """A compiled model."""

    manifest: Manifest
    constants: Sequence[Array]
    """Byte arrays, shared by all programs."""
    remainder: bytes | memoryview | None = None
    """A `.tflite` file with the nodes that run on the CPU."""
    file: MappedFile | WatchedFile | None = None
    """What the constants are views of: the blob's own file, or that of a large model."""

    def check_unchanged(self) -> None:
        """Call this before reading constants or the remainder."""
        if self.file:
            self.file.check_unchanged()


class _Index(msgspec.Struct, frozen=True):
    manifest: Manifest
    constants: list[tuple[Count, Count]]
    """The offset and the size of each. They may overlap."""
    remainder: tuple[Count, Count] | None


def write_blob(blob: Blob, path: str | os.PathLike[str]) -> None:
    save(path, BLOB, blob_chunks(blob))


def blob_chunks(blob: Blob) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a blob's file, without copying its constants."""
    blob.check_unchanged()
    arrays, ranges = sections_of(blob.constants)
    sections = [array.data for array in arrays]
    if blob.remainder is not None:
        sections.append(memoryview(blob.remainder).cast("B"))
    body: list[bytes | memoryview] = []
    spans, end = [], _HEADER.size
    for section in sections:
        gap = -end % DDR_ALIGNMENT
        body += [bytes(gap), section]
        spans.append((end + gap, len(section)))
        end += gap + len(section)
    remainder = None if blob.remainder is None else spans.pop()
    spans = [(spans[section][0] + start, size) for section, start, size in ranges]
    index = msgspec.msgpack.encode(_Index(blob.manifest, spans, remainder), enc_hook=_plain)
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, end + len(index) + CHECKSUM_BYTES, end)
    digest = xxhash.xxh3_64()
    for chunk in (header, *body, index):
        digest.update(chunk)
        yield chunk
    yield digest.digest()


def read_blob(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Blob:
    """Read and check a blob. A file's constants are mapped, not copied."""
    if isinstance(source, bytes | bytearray | memoryview):
        name, file, data = "the blob", None, _aligned_copy(source)
    elif isinstance(source, str | os.PathLike):
        file = MappedFile(user_path(source))
        name, data = os.fspath(source), file.data
    else:
        raise BlobError(f"a blob is a path or bytes, not {type(source).__name__}")
    version, index_offset = _check_envelope(name, data)
    try:
        return _decode(version, data[:index_offset], data[index_offset:-CHECKSUM_BYTES], file)
    except (BlobError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BlobError(f"{name} is damaged: {error}; {_REMEDY}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(f"a blob cannot hold {value!r}")


def _aligned_copy(source: bytes | bytearray | memoryview) -> Array:
    given = np.frombuffer(source, np.uint8)
    data = allocate(given.size)
    data[:] = given
    data.flags.writeable = False
    return data


def _check_envelope(name: str, data: Array) -> tuple[int, int]:
    """Check the header and the checksum, and return the version and where the index begins."""
    head = data[: _HEADER.size].tobytes()
    if not head:
        raise BlobError(f"{name} is empty: {_REMEDY}")
    if head[4:8] == b"TFL3":
        raise BlobError(f"{name} is a TFLite model, not a context blob: compile it first")
    if (kind := kind_of(data.data)) and kind != BLOB:
        raise BlobError(f"{name} is not a context blob, but {kind.name}")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise BlobError(f"{name} is not a context blob: make one with `qcompiler compile`")
    if len(head) < _HEADER.size:
        raise BlobError(f"{name} is cut short, at {len(head)} bytes: {_REMEDY}")
    _, version, size, index_offset = _HEADER.unpack(head)
    if version > FORMAT_VERSION:
        raise BlobError(
            f"{name} has format version {version}, which is newer than this qcompiler's "
            f"({FORMAT_VERSION}): upgrade qcompiler, or {_REMEDY}"
        )
    if data.size < size:
        raise BlobError(f"{name} is cut short, at {data.size} of {size} bytes: {_REMEDY}")
    if checksum(data) != data[-CHECKSUM_BYTES:].tobytes():
        raise BlobError(f"{name} is damaged: its checksum is wrong; {_REMEDY}")
    if version < 1 or data.size != size or not _HEADER.size <= index_offset < size - CHECKSUM_BYTES:
        raise BlobError(f"{name} is damaged: its header is inconsistent; {_REMEDY}")
    return version, index_offset


def _decode(version: int, body: Array, encoded_index: Array, file: MappedFile | None) -> Blob:
    def section(offset: int, size: int) -> Array:
        if offset % DDR_ALIGNMENT or offset + size > body.size:
            raise BlobError(f"a section of {size} bytes at {offset} is misaligned or outside it")
        return body[offset : offset + size]

    index = msgspec.msgpack.decode(encoded_index.data, type=_Index)
    constants = [section(*span) for span in index.constants]
    manifest = from_format_1(index.manifest) if version == 1 else index.manifest
    check_manifest(manifest, constants)
    remainder = None if index.remainder is None else section(*index.remainder).data
    return Blob(manifest, constants, remainder, file)
