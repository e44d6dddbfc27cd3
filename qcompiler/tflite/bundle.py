"""The files in a bundle: LiteRT-LM's `.litertlm`, or MediaPipe's `.task`, a zip archive."""

import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from struct import Struct
from struct import error as StructError
from typing import Any

from qcompiler import limits
from qcompiler.errors import ModelError
from qcompiler.kinds import HEAD_BYTES, LITERTLM, MODEL, TASK, kind_of
from qcompiler.tflite.checks import check_limit
from qcompiler.tflite.flatbuffer import Flatbuffer, Table

# From LiteRT-LM's litertlm_header_schema.fbs and litertlm_read.cc.
_PREAMBLE = Struct("<8xI12xQ")  # The major version, and where the header ends.
_VERSION = 1
_SECTION_TYPES = {1: "data", 3: "model", 4: "sp_tokenizer", 5: "llm_metadata", 6: "hf_tokenizer"}
_DEPRECATED, _MODEL_SECTION, _STRING_VALUE = 2, 3, 9
_ZIP_ENTRY = Struct("<4s22x2H")  # Signature, and the lengths of the two texts before the data.
_ZIP_ENCRYPTED = 1
_CHUNK_BYTES = 1 << 16
_MOST_LISTED = 16


@dataclass(frozen=True)
class Member:
    """A file in a bundle. `read()` gives its bytes, which are copied only if compressed."""

    name: str
    size: int
    is_model: bool
    read: Callable[[], memoryview] = field(repr=False, compare=False)


def members_of(data: memoryview) -> dict[str, Member]:
    """Return a bundle's files by name. Those of a bundle within it go by `INNER/NAME`."""
    kind = kind_of(data)
    if kind not in (LITERTLM, TASK):
        raise ModelError("it is no .litertlm or .task bundle")
    found = list(_sections(data) if kind == LITERTLM else _Archive().files(data))
    counts = Counter(member.name for member in found)
    members = {}
    for position, member in enumerate(found):
        name = member.name if counts[member.name] == 1 else f"{member.name}.{position}"
        while name in members:
            name += "_"
        members[name] = replace(member, name=name)
    return members


def model_in(data: memoryview, choice: str | None, place: str) -> memoryview:
    """Return a bundle's only model, or the one whose name or number is `choice`."""
    members = members_of(data)
    models = [member for member in members.values() if member.is_model]
    if not models:
        held = ", ".join(repr(name[:80]) for name in [*members][:_MOST_LISTED]) or "nothing"
        raise ModelError(f"the bundle holds no TFLite model, but {held}")
    if choice is None and len(models) == 1:
        return models[0].read()
    names = {str(number): model for number, model in enumerate(models)}
    names |= {model.name: model for model in models}
    if choice in names:
        return names[choice].read()
    listed = [f"{n}: {m.name[:200]!r} ({m.size / 2**20:,.1f} MB)" for n, m in enumerate(models)]
    listed[_MOST_LISTED:] = [f"and {len(rest)} more"] if (rest := listed[_MOST_LISTED:]) else []
    problem = f"holds {len(models)} models" if choice is None else f"has no model {choice!r}"
    how = f"add #NAME or #NUMBER to its path, as in {f'{place}#0'!r}"
    raise ModelError(
        f"the bundle {problem}. To pick one, "
        f"{how if place else 'give qc.read_bundle(content)[NAME].read()'}: {', '.join(listed)}"
    )


def _sections(data: memoryview) -> Iterator[Member]:
    file = Flatbuffer(data)
    version, end = _PREAMBLE.unpack(file.span(0, _PREAMBLE.size))
    if version != _VERSION:
        raise ModelError(f"it is a .litertlm bundle of version {version}, not {_VERSION}")
    check_limit(end, limits.MAX_BUNDLE_INDEX_BYTES, "bytes in its header")
    header = Flatbuffer(file.span(0, end)[_PREAMBLE.size :])
    try:
        sections = _described_sections(header)
    except ModelError as error:
        raise ModelError(f"the bundle's header is damaged: {error}") from None
    for name, kind, begin, stop in sections:
        if not end <= begin <= stop <= len(data):
            raise ModelError(
                f"its section {name[:80]!r} lies from byte {begin} to {stop} of {len(data)}, "
                "so the bundle is cut short or damaged"
            )
        if kind != _DEPRECATED:
            content = data[begin:stop]
            yield Member(name, len(content), kind == _MODEL_SECTION, content.toreadonly)


def _described_sections(header: Flatbuffer) -> list[tuple[str, int, int, int]]:
    """Return each section's name, type, and where it begins and ends."""
    if (listed := header.root().table(1)) is None:
        raise ModelError("it lists no sections")
    check_limit(listed.length(0), limits.MAX_BUNDLE_FILES, "sections")
    return [
        (_section_name(own, kind), kind, own.number(1, "Q"), own.number(2, "Q"))
        for own in listed.tables(0)
        for kind in [own.number(3, "B")]
    ]


def _section_name(section: Table, kind: int) -> str:
    check_limit(section.length(0), _MOST_LISTED * 4, "properties in a section")
    for item in section.tables(0) if kind == _MODEL_SECTION else ():
        is_name = item.text(0) == "model_type" and item.number(1, "B") == _STRING_VALUE
        if is_name and (value := item.table(2)) and (name := value.text(0)):
            return name
    return _SECTION_TYPES.get(kind, f"type_{kind}")


class _Archive:
    """Walks a zip archive and those stored in it, within one limit for them all."""

    def __init__(self) -> None:
        self._count = 0

    def files(self, data: memoryview, prefix: str = "", depth: int = 1) -> Iterator[Member]:
        check_limit(depth, limits.MAX_BUNDLE_DEPTH, "bundles within each other")
        with _zip_errors():
            archive = zipfile.ZipFile(_Stream(data))
            self._count += len(archive.filelist)
            check_limit(self._count, limits.MAX_BUNDLE_FILES, "files")
            for entry in (entry for entry in archive.filelist if not entry.filename.endswith("/")):
                name = prefix + entry.filename
                if entry.flag_bits & _ZIP_ENCRYPTED:
                    raise ModelError(f"its file {name[:80]!r} is encrypted")
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ModelError(f"its file {name[:80]!r} is neither stored nor deflated")
                with archive.open(entry) as file:
                    kind = kind_of(file.read(HEAD_BYTES))
                if entry.compress_type == zipfile.ZIP_DEFLATED:
                    read = partial(_inflated, archive, entry)
                elif kind == TASK:
                    yield from self.files(_stored(data, entry), f"{name}/", depth + 1)
                    continue
                else:
                    read = partial(_checked, _stored(data, entry), entry)
                # By its name, a damaged model is still listed, and is refused when it is picked.
                is_named = name.endswith(".tflite") and "__MACOSX/" not in name
                yield Member(name, entry.file_size, kind == MODEL or is_named, read)


def _stored(data: memoryview, entry: zipfile.ZipInfo) -> memoryview:
    _, *lengths = _ZIP_ENTRY.unpack_from(data, entry.header_offset)
    start = entry.header_offset + _ZIP_ENTRY.size + sum(lengths)
    return Flatbuffer(data).span(start, entry.file_size)


def _checked(content: memoryview, entry: zipfile.ZipInfo) -> memoryview:
    if zlib.crc32(content) != entry.CRC:
        raise ModelError(f"the bundle is damaged: {entry.filename[:80]!r} fails its checksum")
    return content


def _inflated(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> memoryview:
    if entry.file_size > limits.MAX_EXPANDED_BYTES:
        raise ModelError(
            f"{entry.filename[:80]!r} is compressed from {entry.file_size} bytes, and the limit is "
            f"{limits.MAX_EXPANDED_BYTES}: unzip it, or store it with `zip -0`"
        )
    with _zip_errors(), archive.open(entry) as file:
        return memoryview(b"".join(iter(partial(file.read, _CHUNK_BYTES), b"")))


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (
        zipfile.BadZipFile, zlib.error, StructError, EOFError, NotImplementedError, ValueError
    ) as error:  # fmt: skip
        raise ModelError(f"the zip archive is cut short or damaged: {str(error)[:200]}") from None


class _Stream(io.RawIOBase):
    """Bytes as a file, where BytesIO would copy them."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, len(self._data))[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> Any:
        chunk = self._data[self._position :][: None if size is None or size < 0 else size]
        # Only the directory is read in one large piece.
        check_limit(len(chunk), limits.MAX_BUNDLE_INDEX_BYTES, "bytes in its directory")
        self._position += len(chunk)
        return bytes(chunk)
