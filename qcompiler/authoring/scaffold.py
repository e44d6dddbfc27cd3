"""Writes a new op package from the templates beside this file."""

import keyword
import os
import re
import sys
from importlib.resources import files
from pathlib import Path
from string import Template

from qcompiler.errors import OutputError
from qcompiler.files import make_folder, user_path, write_atomically
from qcompiler.qhpi import DEFAULT_PACKAGE

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "package.py": "${name}.py",
    "test.py": "test_${name}.py",
}
_TAKEN = {DEFAULT_PACKAGE, "qcompiler", "numpy", "pytest", "setup", *sys.stdlib_module_names}


def new_package(folder: str | os.PathLike[str]) -> list[Path]:
    """Write a package that is named after its folder, and return its files."""
    folder = user_path(folder)
    name = _module_name(folder.resolve().name)
    paths = [Path(folder, Template(target).substitute(name=name)) for target in _FILES.values()]
    for path in filter(os.path.lexists, paths):
        raise OutputError(f"{path} is there already: choose another folder")
    make_folder(folder)
    for source, path in zip(_FILES, paths, strict=True):
        template = files(__package__).joinpath(f"{source}.template").read_text("utf-8")
        write_atomically(path, [Template(template).substitute(name=name).encode()])
    return paths


def _module_name(folder_name: str) -> str:
    """Return a name that suits Python and pip, and hides no module that the package needs."""
    name = "_".join(re.findall("[a-z0-9]+", folder_name.lower()))
    if not name[:1].isalpha() or name.startswith("test_"):
        return f"ops_{name}".rstrip("_")
    return f"{name}_ops" if keyword.iskeyword(name) or name in _TAKEN else name
