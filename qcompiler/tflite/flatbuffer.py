"""Flatbuffer tables, read with every offset checked.

The generated accessors trust the file, and take several times as long as this.
"""

from struct import Struct, pack, unpack_from
from struct import error as StructError
from typing import Any

from qcompiler.errors import ModelError
from qcompiler.limits import MAX_DESCRIPTION_BYTES

_FORMATS = {code: Struct(f"<{code}") for code in "?bBHiIqQf"}
_UNSIGNED = _FORMATS["I"].unpack_from
_EMPTY = memoryview(b"")
_MAX_SLOTS = 32
_MOST_RAW_BYTES = 1 << 16
_TABLE_CHARGE = 48  # A table costs as much time to open as this many bytes of a vector.


class Flatbuffer:
    """The bytes of a file, and a count of how much has been decoded from them."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._decoded_bytes = 0
        self._layouts: dict[int, tuple[int, ...]] = {}

    def root(self) -> "Table":
        return Table(self, self.number(0, "I"))

    def number(self, position: int, code: str) -> Any:
        """Return the number of the `struct` format `code` at `position`."""
        try:
            return _FORMATS[code].unpack_from(self.data, position)[0]
        except StructError:
            raise self._outside(position) from None

    def span(self, start: int, size: int) -> memoryview:
        if start + size > len(self.data):
            raise self._outside(start + size)
        return self.data[start : start + size]

    def vector(self, field: int, item_bytes: int) -> memoryview:
        """Return the bytes of the vector that a field points to."""
        position = field
        try:
            position += _UNSIGNED(self.data, position)[0]
            return self.span(position + 4, _UNSIGNED(self.data, position)[0] * item_bytes)
        except StructError:
            raise self._outside(position) from None

    def charge(self, size: int) -> None:
        """Count `size` bytes that are about to become Python objects."""
        self._decoded_bytes += size
        if self._decoded_bytes > MAX_DESCRIPTION_BYTES:
            raise ModelError(
                f"names, shapes, scales and options pass the limit of {MAX_DESCRIPTION_BYTES} bytes"
            )

    def layout(self, position: int) -> tuple[int, ...]:
        """Return each slot's offset (0 if absent) from the vtable at `position`."""
        layout = self._layouts.get(position)
        if layout is None:
            if position < 0:
                raise self._outside(position)
            count = min(max(self.number(position, "H") // 2 - 2, 0), _MAX_SLOTS)
            offsets = unpack_from(f"<{count}H", self.span(position + 4, 2 * count))
            layout = self._layouts[position] = offsets + (0,) * (_MAX_SLOTS - count)
        return layout

    def _outside(self, position: int) -> ModelError:
        return ModelError(
            f"it points to byte {position} of a file of {len(self.data)} bytes, "
            "so the file is cut short or damaged"
        )


class Table:
    """A table, whose fields go by their slot numbers. An absent vector or string is empty."""

    __slots__ = ("_file", "_layout", "_position")

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self._file = file
        self._position = position
        self._layout = file.layout(position - file.number(position, "i"))

    def number(self, slot: int, code: str, default: Any = 0) -> Any:
        offset = self._layout[slot]
        return self._file.number(self._position + offset, code) if offset else default

    def table(self, slot: int) -> "Table | None":
        return Table(self._file, self._follow(slot)) if self._layout[slot] else None

    def length(self, slot: int) -> int:
        length: int = self._file.number(self._follow(slot), "I") if self._layout[slot] else 0
        return length

    def view(self, slot: int, item_bytes: int = 1) -> memoryview:
        """Return a vector's bytes, without copying them."""
        offset = self._layout[slot]
        return self._file.vector(self._position + offset, item_bytes) if offset else _EMPTY

    def numbers(self, slot: int, code: str) -> tuple[Any, ...]:
        if not (offset := self._layout[slot]):
            return ()
        item_bytes = _FORMATS[code].size
        view = self._file.vector(self._position + offset, item_bytes)
        self._file.charge(len(view))
        return unpack_from(f"<{len(view) // item_bytes}{code}", view)

    def text(self, slot: int) -> str:
        view = self.view(slot)
        self._file.charge(len(view))
        return str(view, "utf-8", "replace")

    def tables(self, slot: int) -> list["Table"]:
        self._file.charge(self.length(slot) * _TABLE_CHARGE)
        offsets = self.numbers(slot, "I")
        start = self._follow(slot) + 4 if offsets else 0
        return [Table(self._file, start + 4 * at + offset) for at, offset in enumerate(offsets)]

    def raw(self) -> bytes:
        """Copy a table of an unknown kind, as a flatbuffer of its own.

        Any field may lead to a vector or a string, so all that one could reach comes along.
        """
        file, start = self._file, self._position
        vtable = start - file.number(start, "i")
        layout = bytes(file.span(vtable, max(file.number(vtable, "H"), 4)))
        end = start + max(file.number(vtable + 2, "H"), 4)
        limit = min(start + _MOST_RAW_BYTES, len(file.data))
        for at in [start + offset for offset in self._layout if offset and offset % 4 == 0]:
            if at + 4 <= limit and at < (target := at + file.number(at, "I")) <= limit - 4:
                count = file.number(target, "I")
                if target % 4 == 0 and target + 4 + count <= limit:
                    end = max(end, min(target + 5 + 8 * count, limit))
        file.charge(end - start)
        layout += bytes((start - 4 - len(layout)) % 8)  # The fields keep their alignment.
        root, body = 4 + len(layout), file.span(start + 4, end - start - 4)
        return b"".join([pack("<I", root), layout, pack("<i", len(layout)), body])

    def _follow(self, slot: int) -> int:
        position = self._position + self._layout[slot]
        offset: int = self._file.number(position, "I")
        return position + offset
