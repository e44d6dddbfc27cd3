"""What the three programs share: one message for each failure, and no traceback."""

import errno
import glob
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from itertools import dropwhile
from pathlib import Path

from qcompiler.errors import Error, ExecutionError, PackageError
from qcompiler.files import user_path
from qcompiler.host import IS_WINDOWS

FAILED_CHECK = 3
"""An exit status. An error gives 1, and a wrong flag 2."""
_OWN_PACKAGES = ("qcompiler", "qcompiler.dialects", "qcompiler.passes", "qcompiler.runtime")
_OWN_LIBRARIES = ("ai_edge_litert", "flatbuffers", "numpy")


def is_standard_output(path: str) -> bool:
    try:
        return os.path.samestat(user_path(path).stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def expanded(arguments: Iterable[str]) -> list[str]:
    """The shells of Windows leave `*` and `?` to the program. No file name there has them."""

    def matches(argument: str) -> list[str]:
        is_pattern = IS_WINDOWS and ("*" in argument or "?" in argument)
        return sorted(glob.glob(argument.replace("[", "[[]"))) if is_pattern else []  # noqa: PTH207

    return [name for argument in arguments for name in matches(argument) or [argument]]


def guarded(name: str, action: Callable[[], int | None]) -> int:
    """Run a program's work, and return its exit status."""
    logging.basicConfig(format=f"{name}: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: _say(f"{name}: warning: {text}")
            status = action() or 0
        sys.stdout.flush()
        return status
    except Error as error:
        from qcompiler.report.text import printable  # --help need not wait for it.

        _show_authors_frames(error)
        lines = str(error).split("\n")  # They may quote a damaged file.
        _say(f"{name}: error: " + "\n".join(map(printable, lines)))
        return 1
    except MemoryError:
        _say(f"{name}: error: this host has run out of memory")
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not _is_broken_pipe(error):
            raise
        # As in `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _is_broken_pipe(error: OSError) -> bool:
    is_so_on_windows = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (IS_WINDOWS and is_so_on_windows)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _show_authors_frames(error: Error) -> None:
    """An exception in an op package is its author's to debug, so it keeps their frames."""
    if isinstance(error, PackageError | ExecutionError) and error.__cause__:
        frames = traceback.extract_tb(error.__cause__.__traceback__)
        theirs = [frame for frame in frames if not _is_ours(frame.filename)]
        if theirs := list(dropwhile(lambda frame: _is_library(frame.filename), theirs)):
            _say(
                "Traceback (most recent call last):\n"
                + "".join(traceback.format_list(theirs)).rstrip()
            )


def _is_library(filename: str) -> bool:
    """A library that we called ourselves, with no author's frame above it, is nobody's to debug."""
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == filename:
            return name.partition(".")[0] in {*sys.stdlib_module_names, *_OWN_LIBRARIES}
    return False


def _is_ours(filename: str) -> bool:
    packages = (sys.modules.get(name) for name in _OWN_PACKAGES)
    folders = (Path(package.__path__[0]) for package in packages if package)
    return filename.startswith("<") or any(map(Path(filename).is_relative_to, folders))
