"""A file in memory, which another program may write over while it is in use."""

import os
import stat
import weakref
from pathlib import Path

import numpy as np
import xxhash

from qcompiler.errors import BlobError, ModelError
from qcompiler.host import contents
from qcompiler.qhpi import Array

CHECKSUM_BYTES = 8


class MappedFile:
    """Replacing or deleting the file leaves `data` as it was. Writing into it, as cp does, not."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise BlobError(f"{path} is not a file: give the path of a context blob")
            self._descriptor = os.open(path, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            self._status = os.fstat(self._descriptor)
            held = contents(self._descriptor) if self._status.st_size else b""
            self.data: Array = np.frombuffer(held, np.uint8)
            if isinstance(held, bytes):  # A copy needs no watching.
                self._close()
        except (OSError, ValueError) as error:
            raise BlobError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
        self._checksum = self.data[-CHECKSUM_BYTES:].tobytes()

    def check_unchanged(self) -> None:
        """Reading past the end of a file that has shrunk would end the process."""
        if not self._close.alive:
            return
        status = os.fstat(self._descriptor)
        if status.st_size != self.data.size or (
            status.st_mtime_ns != self._status.st_mtime_ns and checksum(self.data) != self._checksum
        ):
            raise BlobError(
                f"{self._path} has been written over since it was loaded: load it again"
            )
        self._status = status


class WatchedFile:
    """A model's file, whose weights a context maps rather than copies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ModelError(
                f"{self._path} has been written over since it was compiled: compile it again"
            )

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def checksum(data: Array) -> bytes:
    """Return what the last bytes of a blob should be."""
    return xxhash.xxh3_64_digest(data[:-CHECKSUM_BYTES].data)
