"""The model cache: a blob for each token and key. `docs/formats.md` describes the files."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from qcompiler.compiling.options import CompileOptions
from qcompiler.errors import BlobError, OutputError
from qcompiler.files import make_folder, user_path
from qcompiler.qhpi import DEFAULT_PACKAGE, OpPackage
from qcompiler.qhpi.package import Registry
from qcompiler.running.packages import installed_packages
from qcompiler.runtime.blob import FORMAT_VERSION, Blob, read_blob, write_blob
from qcompiler.tflite.digest import constants_digest, structure_digest
from qcompiler.tflite.records import Model
from qcompiler.version import __version__

_CACHE_VERSION = 1
_KEY_OPTION = "cache_key"
_ABANDONED_SECONDS = 3600
# These are in other parts of the key, or have no bearing on a blob.
_NOT_CHOICES = ("target", "backend", "vtcm_mb", "op_packages", "cache_dir", "model_token")


class Key(NamedTuple):
    """A digest of each thing that a blob depends on."""

    graph: str
    constants: str
    file: str
    """Records leave out some of what the CPU's nodes depend on, and a remainder holds that."""
    options: str
    target: str
    compiler: str
    packages: str


def cached(
    model: Model,
    file: bytes | memoryview,
    options: CompileOptions,
    registry: Registry,
    build: Callable[[], Blob],
    log: logging.Logger | None = None,
) -> Blob:
    """Restore a model's blob, or else build and save it. A failing cache is logged, no more."""
    assert options.cache_dir and options.model_token
    log = log or logging.getLogger("qcompiler.cache")
    customs = {node.op for graph in model.subgraphs for node in graph.nodes if node.is_custom}
    given = [*registry.packages.values()] if options.op_packages else []
    # An installed package may claim a custom op, or supply ops that another package creates.
    installed = [*installed_packages()] if customs or given else []
    claimants = (package for package in installed if customs & _claims(package).keys())
    if not _have_keys([*given, *claimants], log):
        return build()
    key = _key(model, file, options, [*given, *installed])
    folder, stem = user_path(options.cache_dir), _stem(options.model_token)
    path = folder / f"{stem}-{'-'.join(key)}.qctx"
    try:
        if path.exists():
            blob = _without_key(read_blob(path), key, path)
            for name in blob.manifest.packages.keys() - {DEFAULT_PACKAGE}:
                registry.discover(name=name)
            log.info("cache: restored %s", path)
            return blob
        log.info("cache miss for %r: %s", options.model_token, _difference(folder, stem, key))
    except (BlobError, OSError, ValueError) as error:
        log.warning("cache: compiling again, since the entry cannot be used: %s", error)
    blob = build()
    if not _have_keys(registry.packages.values(), log):
        return blob
    try:
        make_folder(folder)
        _sweep(folder)
        keyed = replace(blob.manifest, options=blob.manifest.options | {_KEY_OPTION: "-".join(key)})
        write_blob(replace(blob, manifest=keyed), path)
        log.info("cache: saved %s", path)
    except (OutputError, ValueError) as error:
        log.warning("cache: going on without it: %s", error)
    return blob


def _have_keys(packages: Iterable[OpPackage], log: logging.Logger) -> bool:
    """Only its author can tell what a package's code reads. The built-in one has our version."""
    lacking = [p.name for p in packages if p.cache_key is None and p.name != DEFAULT_PACKAGE]
    if lacking:
        log.warning("cache: not used, since the op package %r declares no cache_key", lacking[0])
    return not lacking


def _claims(package: OpPackage) -> dict[str, str]:
    return {claim: name for name, info in package.ops.items() for claim in info.claimed_ops}


def _key(
    model: Model, file: bytes | memoryview, options: CompileOptions, packages: Iterable[OpPackage]
) -> Key:
    names = [field.name for field in fields(options) if field.name not in _NOT_CHOICES]
    choices = _plain([options.recorded(), *(getattr(options, name) for name in names)])
    keyed = (package for package in packages if package.cache_key is not None)
    chip = options.chip
    return Key(
        _digest([*map(structure_digest, model.subgraphs), model.signatures]),
        _digest([*map(constants_digest, model.subgraphs)]),
        xxhash.xxh3_64_hexdigest(file),
        _digest(choices),
        _digest(replace(chip, path=Path(), title="", aliases=(), grades={})),
        _digest((__version__, FORMAT_VERSION, _CACHE_VERSION)),
        _digest([(p.name, p.version, p.cache_key, _claims(p)) for p in keyed]),
    )


def _plain(value: Any) -> object:
    """Return an option's value in a form that prints alike in every process."""
    if isinstance(value, Mapping | Set):
        members = value.items() if isinstance(value, Mapping) else value
        return sorted(ascii(_plain(member)) for member in members)
    return [*map(_plain, value)] if np.iterable(value) and not isinstance(value, str) else value


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _stem(token: str) -> str:
    """A token is a name, never a path. Its digest keeps apart those that come out alike."""
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', token[:40])}-{_digest(token)}"


def _without_key(blob: Blob, key: Key, path: Path) -> Blob:
    options = dict(blob.manifest.options)
    if options.pop(_KEY_OPTION, None) != "-".join(key):
        raise BlobError(f"{path} holds another model than its name says")
    return replace(blob, manifest=replace(blob.manifest, options=options))


def _difference(folder: Path, stem: str, key: Key) -> str:
    """Compare a key with the nearest of the token's entries."""
    differences = []
    for path in folder.glob(f"{stem}-*.qctx"):
        other = path.stem.removeprefix(f"{stem}-").split("-")
        parts = [name for name, a, b in zip(Key._fields, key, other, strict=False) if a != b]
        differences.append([name for name in parts if name != "file" or parts[0] == "file"])
    if not differences:
        return "it has no entry yet"
    nearest = min(differences, key=len)
    return f"its nearest entry differs in: {', '.join(nearest)}"


def _sweep(folder: Path) -> None:
    """Remove what a process left when it was killed while writing."""
    for path in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
