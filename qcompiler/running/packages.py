"""Finding op packages: as objects, `.py` files, folders, modules or installed entry points."""

import importlib
import os
import sys
import tomllib
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import cast

from qcompiler.errors import PackageError
from qcompiler.files import user_path
from qcompiler.ops import builtin_package
from qcompiler.qhpi import OpPackage, RegistrationWarning
from qcompiler.qhpi.package import Registry

ENTRY_POINT_GROUP = "qcompiler.op_packages"

PackageSource = OpPackage | ModuleType | str | os.PathLike[str]


def listed(sources: PackageSource | Iterable[PackageSource]) -> list[PackageSource]:
    is_list = isinstance(sources, Iterable) and not isinstance(sources, str)
    return list(cast(Iterable[PackageSource], sources if is_list else [sources]))


def portable(source: PackageSource) -> PackageSource:
    """Name a package so that another process finds it, from any working folder."""
    if isinstance(source, ModuleType):
        return source.__name__
    is_path = isinstance(source, str | os.PathLike) and (
        os.fspath(source).endswith(".py") or (user_path(source) / "pyproject.toml").is_file()
    )
    return user_path(cast(str, source)).absolute() if is_path else source


def registry_of(sources: PackageSource | Iterable[PackageSource]) -> Registry:
    """Return the built-in package and the given ones. Installed ones join when they are needed."""
    given = (package for source in listed(sources) for package in load_packages(source))
    return Registry([builtin_package(), *given], installed_packages)


class DeferredRegistry(Registry):
    """`registry_of(())`, made at its first use: a restored model needs no kernel until it runs."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        for key, value in vars(registry_of(())).items():
            vars(self).setdefault(key, value)
        return object.__getattribute__(self, name)


def load_packages(source: PackageSource) -> list[OpPackage]:
    """Return a package itself, or those that a file, a folder, an entry point or a module has."""
    found = _imported(os.fspath(source)) if isinstance(source, str | os.PathLike) else [source]
    members = (m for f in found for m in (vars(f).values() if isinstance(f, ModuleType) else [f]))
    packages = [*dict.fromkeys(member for member in members if isinstance(member, OpPackage))]
    if not packages:
        raise PackageError(f"{source} is no op package, and defines none: make an OpPackage in it")
    return packages


def installed_packages() -> Iterator[OpPackage]:
    from importlib.metadata import entry_points

    for name in sorted(entry_points(group=ENTRY_POINT_GROUP).names):
        try:
            yield from _packages_of_entry_point(name)
        except Exception as error:  # It may have nothing to do with this model.
            text = f"the installed op package {name} is passed over: {error}"
            warnings.warn(text, RegistrationWarning, stacklevel=1)


def _packages_of_entry_point(name: str) -> list[OpPackage]:
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP, name=name)
    return [package for point in points for package in load_packages(point.load())]


def _imported(name: str) -> Iterable[object]:
    path = user_path(name)
    if name.endswith(".py") and not path.is_file():
        raise PackageError(f"cannot load the op package {name}: there is no such file")
    try:
        if name.endswith(".py"):
            return [_run_file(path)]
        if files := _declared_files(path):
            return list(map(_run_file, files))
        if installed := _packages_of_entry_point(name):
            return installed
        if not all(map(str.isidentifier, name.split("."))):
            raise ModuleNotFoundError(name=name)
        return [importlib.import_module(name)]
    except PackageError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise PackageError(
                f"cannot find the op package {name}: it is no .py file, no module, no entry point, "
                f"and no folder whose pyproject.toml has the entry points {ENTRY_POINT_GROUP}"
            ) from None
        problem = f"{type(error).__name__}: {error}"
        raise PackageError(f"cannot load the op package {name}: {problem}") from error


def _declared_files(folder: Path) -> list[Path]:
    """Return the files that a project's entry points name, so that it need not be installed."""
    if not (project := folder / "pyproject.toml").is_file():
        return []
    groups = tomllib.loads(project.read_text("utf-8-sig")).get("project", {}).get("entry-points")
    targets = (groups or {}).get(ENTRY_POINT_GROUP, {}).values()
    modules = dict.fromkeys(target.partition(":")[0].replace(".", "/") for target in targets)
    forms = ("{}.py", "src/{}.py", "{}/__init__.py", "src/{}/__init__.py")
    files = (folder / form.format(module) for module in modules for form in forms)
    return list(filter(Path.is_file, files))


def _run_file(path: Path) -> ModuleType:
    """Each load is fresh, with no cached bytecode: an edit takes effect, and names may repeat."""
    name = f"_op_package_{uuid.uuid4().hex}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path.absolute())
    if path.name == "__init__.py":
        module.__package__, module.__path__ = name, [str(path.absolute().parent)]
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    finally:
        del sys.modules[name]
    return module
