"""Where a command's work runs: in local processes, or on a Dask cluster."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qcompiler.errors import OptionError

_CONNECT_SECONDS = 10


def add_worker_flags(parser: argparse.ArgumentParser) -> None:
    places = parser.add_mutually_exclusive_group()
    places.add_argument(
        "-j", "--workers", type=int, metavar="N", help="local processes; one a core by default"
    )
    places.add_argument(
        "--scheduler", metavar="ADDRESS", help="use a Dask cluster, whose workers see these files"
    )


@contextmanager
def worker_keywords(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Give the keywords `workers` or `executor`. A cluster stays connected meanwhile."""
    if (address := arguments.scheduler) is None:
        yield {"workers": arguments.workers}
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise OptionError("--scheduler needs Dask: install qcompiler's extra `dask`") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        threads = sum(client.nthreads().values())
        yield {"executor": client.get_executor(pure=False), "workers": threads or None}
