"""A pytest plugin that takes the C libraries from the folder in REBUILT_LIBRARIES."""

import os
from importlib.util import spec_from_file_location
from pathlib import Path

import qcompiler.host


def _find_spec(name):
    (path,) = Path(os.environ["REBUILT_LIBRARIES"]).glob(f"{name.rpartition('.')[2]}.*so")
    return spec_from_file_location(name, path)


qcompiler.host.find_spec = _find_spec
