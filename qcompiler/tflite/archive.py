"""The zip archive that TFLite's metadata tools append to a model, with its labels and vocabularies.

Its directory counts offsets from the start of the model's file, so they move with the archive.
"""

from struct import Struct

_END = Struct("<4s6xHIIH")  # Signature, entries, the directory's size and offset, comment length.
_ENTRY = Struct("<4s24x3H8xI")  # Signature, the lengths of three texts, and the member's offset.
_OFFSET = Struct("<I")
_LONGEST_END = _END.size + 0xFFFF


def appended_archive(data: memoryview) -> bytes:
    """Return the archive at the end of a file as a zip file of its own, or nothing."""
    tail = bytes(data[-_LONGEST_END:])
    end = len(data) - len(tail) + tail.rfind(b"PK\5\6")
    if b"PK\5\6" not in tail or not (fields := _offset_fields(data, end)):
        return b""
    _, _, size, directory, _ = _END.unpack_from(data, end)
    first = min(_OFFSET.unpack_from(data, at)[0] for at in fields)
    start = end - size - directory + first
    return _moved(data[start:], end - start, -first) if start >= 0 else b""


def archive_at(archive: bytes, position: int) -> bytes:
    """Return what to append to a file of `position` bytes. Past 4 GB, offsets stay relative."""
    if not archive or position + len(archive) >= 1 << 32:
        return archive
    return _moved(memoryview(archive), archive.rfind(b"PK\5\6"), position)


def _moved(archive: memoryview, end: int, distance: int) -> bytes:
    moved = bytearray(archive)
    for at in _offset_fields(archive, end):
        _OFFSET.pack_into(moved, at, _OFFSET.unpack_from(moved, at)[0] + distance)
    return bytes(moved)


def _offset_fields(data: memoryview, end: int) -> list[int]:
    """Return where each offset is stored, or nothing if this is no archive's end record."""
    if end + _END.size > len(data):
        return []
    _, count, size, _, comment = _END.unpack_from(data, end)
    if not count and (size or end + _END.size + comment != len(data)):
        return []
    fields, at = [], end - size
    for _ in range(count):
        if not 0 <= at <= end - _ENTRY.size:
            return []
        signature, *lengths, _ = _ENTRY.unpack_from(data, at)
        if signature != b"PK\1\2":
            return []
        fields.append(at + _ENTRY.size - _OFFSET.size)
        at += _ENTRY.size + sum(lengths)
    return [*fields, end + 16]
