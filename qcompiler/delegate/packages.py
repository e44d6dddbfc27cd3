"""Op packages as Qualcomm's delegate is told of them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from qcompiler.errors import PackageError
from qcompiler.qhpi import OpPackage
from qcompiler.running.packages import PackageSource, load_packages


@dataclass(frozen=True)
class OpPackageInfo:
    name: str
    """Picks one of the packages at `path`. An empty name takes them all."""
    path: PackageSource
    """Whatever `op_packages` of `compile` takes."""
    provider: str = ""
    """Has no effect: a Python package is found by its name."""
    target: str = ""
    """Has no effect: one package serves both to prepare and to run."""
    ops_map: Mapping[str, str] = field(default_factory=dict)
    """For each TFLite custom op, the package's op that it becomes."""


def packages_of(infos: Iterable[OpPackageInfo]) -> list[OpPackage]:
    """Entries with one name are one package, which a device needs once for each target."""
    found: dict[str, tuple[OpPackage, dict[str, str]]] = {}
    for info in infos:
        for package in _load(info):
            found.setdefault(package.name, (package, {}))[1].update(info.ops_map or {})
    return [_mapped(package, ops_map) for package, ops_map in found.values()]


def _load(info: OpPackageInfo) -> list[OpPackage]:
    if isinstance(info.path, str | os.PathLike) and os.fspath(info.path).endswith(".so"):
        raise PackageError(
            f"cannot load the op package {info.path}: a Hexagon library does not run here; "
            "give the package's .py file"
        )
    packages = load_packages(info.path)
    if named := [package for package in packages if info.name in ("", package.name)]:
        return named
    names = ", ".join(package.name for package in packages)
    raise PackageError(f"{info.path} has no op package named {info.name!r}, only {names}")


def _mapped(package: OpPackage, ops_map: Mapping[str, str]) -> OpPackage:
    if not ops_map:
        return package
    claims = {
        name: [claim for claim in info.claimed_ops if claim not in ops_map]
        for name, info in package.ops.items()
    }
    for custom, op in ops_map.items():
        if (name := op if "::" in op else f"{package.name}::{op}") not in claims:
            raise PackageError(
                f"ops_map turns {custom!r} into {op!r}, but the package has {', '.join(claims)}"
            )
        claims[name].append(custom)
    ops = [replace(info, claims=claims[name]) for name, info in package.ops.items()]
    return OpPackage(package.name, ops, package.version, cache_key=package.cache_key)
