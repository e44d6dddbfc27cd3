"""Op packages, and the registry that one compile or one context holds."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from difflib import get_close_matches
from functools import cache, cached_property
from typing import Any

from qcompiler.errors import PackageError
from qcompiler.qhpi.graph import Op, OpRef
from qcompiler.qhpi.inputs import InputNames
from qcompiler.qhpi.kernels import Kernel
from qcompiler.qhpi.source import Case, SourceNode
from qcompiler.qhpi.tensor import Tensor
from qcompiler.qhpi.types import DEFAULT_PACKAGE, OutputDef, Resource, Shape, Status

RewriteOpFunc = Callable[[Op], Op | OpRef]
Pattern = Callable[[Op], Op | OpRef | None]
TileShapeRequired = Callable[[Op], Shape]
TileShapeLegalized = Callable[[Op, Shape], Shape]
BuildTileOfOp = Callable[[Op, Shape, Shape], Op | OpRef]

_CALLBACKS = (
    *("early_rewrite", "shape_required", "shape_legalized", "build_tile", "late_rewrite"),
    *("accepts", "parameters", "infer_shapes", "reference", "cases"),
)


class RegistrationWarning(UserWarning):
    """An op was registered, but part of its description has no effect."""


@dataclass(frozen=True, eq=False)
class OpInfo:
    """An op: its kernels and its callbacks. A callback that changes nothing returns `op`."""

    name: str
    """`Op`, or `package::Op`."""
    kernels: Sequence[Kernel] = ()
    _: KW_ONLY
    inputs: str | Sequence[str] | None = None
    """Names for its inputs, as in "x, weights, scales?" or "parts..., axis".

    Dumps show them, and other counts are refused. An input named `clamp` is a constant of the
    lowest and the highest stored result, which a RELU after the op is folded into.
    """
    early_rewrite: RewriteOpFunc | None = None
    """Replaces the op before tiling. What it makes is rewritten in turn."""
    patterns: Mapping[str, Pattern] | None = None
    """Early rewrites of other ops, by the name of each root, such as `q::QNN_Multiply`.

    One gets every op of that name, before any built-in rewrite, and returns what replaces it, or
    None. So a fusion is rooted at its last op, and looks back through the producers.
    """
    shape_required: TileShapeRequired | None = None
    """For each dimension, the multiple that tiles start at, or NO_TILING. `()` leaves it free."""
    shape_legalized: TileShapeLegalized | None = None
    """Enlarges a proposed tile shape until it is legal."""
    tile_output: int = 0
    """The result that tile shapes speak of."""
    build_tile: BuildTileOfOp | None = None
    """Builds what computes the box (start, extent) of that result. Without it there is one tile."""
    late_rewrite: RewriteOpFunc | None = None
    """Replaces a tile, before layouts and placement."""
    claims: str | Sequence[str] | None = None
    """The TFLite ops that become this one: builtins such as HARD_SWISH, custom ops, composites.

    By default it is the custom op with this op's own name, or none for an op with `patterns`.
    """
    accepts: Callable[[SourceNode], bool | str] | None = None
    """True to take a claimed node; else False, or the reason as a string.

    A builtin or a composite that is declined is compiled as usual.
    """
    parameters: Callable[[SourceNode], Sequence[Any]] | None = None
    """The constants that follow a claimed node's inputs: bytes, numbers, lists or arrays."""
    infer_shapes: Callable[[SourceNode], Sequence[Shape]] | None = None
    """A claimed node's result shapes. Without it they are the builtin's, or else the file's."""
    per_channel_constants: bool = False
    """Whether to take nodes with a constant that has a scale for each channel.

    Such a constant arrives with a stepsize of 1, so `parameters` must pass its scales on.
    """
    reference: Callable[..., Any] | None = None
    """For `qcompiler package check`: the result, or a tuple of them, from real-valued arrays."""
    cases: Callable[[OutputDef], Iterable[Case]] | None = None
    """The nodes to check, given a tensor of each shape and type that the check tries.

    By default there is one, with that tensor for each argument of `reference`.
    """

    @cached_property
    def input_names(self) -> InputNames | None:
        return None if self.inputs is None else InputNames(self.inputs)

    @property
    def claimed_ops(self) -> Sequence[str]:
        if self.claims is None:
            return [] if self.patterns else [self.name.rpartition("::")[2]]
        claims = self.claims
        return [claims] if isinstance(claims, str) else claims


class OpPackage:
    """A named set of ops. Making one checks it: faults raise, and doubts warn.

    A compile that uses the package is cached only if it has a `cache_key`, which its author changes
    with anything that its code does or reads.
    """

    def __init__(
        self,
        name: str,
        ops: Iterable[OpInfo],
        version: str = "0",
        *,
        cache_key: str | bytes | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or "::" in name:
            raise PackageError(f"{name!r} cannot name a package: it is empty or holds '::'")
        if not isinstance(cache_key, str | bytes | None):
            raise PackageError(f"the cache_key of {name} is {cache_key!r}: give a string or bytes")
        self.name = name
        self.cache_key = cache_key
        self.version = str(version)
        self.ops: dict[str, OpInfo] = {}
        """By full name."""
        self.status = Status.SUCCESS
        for info in ops:
            if not isinstance(info, OpInfo):
                raise PackageError(f"the ops of {name} must be OpInfo objects, not {info!r}")
            full_name = info.name if "::" in info.name else f"{name}::{info.name}"
            if name != DEFAULT_PACKAGE:  # A test checks its hundreds of kernels, not every start.
                self._check(full_name, info)
                info = _with_distinct_names(info)
            self.ops[full_name] = info

    def __repr__(self) -> str:
        return f"<OpPackage {self.name} {self.version}: {len(self.ops)} ops>"

    def _check(self, full_name: str, info: OpInfo) -> None:
        if problems := self._problems(full_name, info):
            raise PackageError(f"cannot register {full_name}: {'; '.join(problems)}")
        for doubt in _doubts(info):
            self.status = Status.REGISTRATION_WARNING
            warnings.warn(f"{full_name}: {doubt}", RegistrationWarning, stacklevel=3)

    def _problems(self, full_name: str, info: OpInfo) -> list[str]:
        package, _, op = full_name.partition("::")
        kernels = info.kernels
        if not isinstance(kernels, Sequence) or not all(isinstance(k, Kernel) for k in kernels):
            return ["its kernels must be a list of Kernel"]
        try:
            _ = info.input_names
        except (TypeError, ValueError) as error:
            return [str(error)]
        faults = {
            f"its name must be `Op` or `{self.name}::Op`": package != self.name or not op,
            **{
                f"{name} must be a function": not (value is None or callable(value))
                for name, value in vars(info).items()
                if name in _CALLBACKS
            },
            "patterns must map names of ops to functions": not (
                isinstance(patterns := info.patterns or {}, Mapping)
                and all(isinstance(root, str) and callable(f) for root, f in patterns.items())
            ),
            "a composite or a custom op is claimed by its own name, such as odml.rms_norm": any(
                claim in ("STABLEHLO_COMPOSITE", "CUSTOM") for claim in info.claimed_ops
            ),
            "the name is taken": full_name in self.ops,
            "it has no kernel, and no callback that could replace it": not (
                info.kernels
                or info.early_rewrite
                or info.build_tile
                or info.late_rewrite
                or patterns
            ),
            "tile_output is negative": info.tile_output < 0,
        }
        return [text for text, is_so in faults.items() if is_so] + [
            f"kernel {kernel.name}: {text}" for kernel in kernels for text in kernel.problems()
        ]


def _with_distinct_names(info: OpInfo) -> OpInfo:
    """A blob finds a kernel by its name, which two lambdas share, as do two uses of a function."""
    seen, kernels = Counter[str](), []
    for kernel in info.kernels:
        seen[name := kernel.name] += 1
        kernels.append(replace(kernel, name=f"{name}#{seen[name]}" if seen[name] > 1 else name))
    return replace(info, kernels=kernels)


def _doubts(info: OpInfo) -> Iterable[str]:
    if (info.shape_required or info.shape_legalized) and not info.build_tile:
        yield "tile shapes have no effect without build_tile"
    for kernel in info.kernels:
        if kernel.multithreaded and kernel.resources == Resource.MAIN:
            yield f"kernel {kernel.name} is multithreaded, but MAIN is one thread"
        if kernel.precomputed_data_size and not kernel.precompute:
            yield f"kernel {kernel.name} has a precomputed_data_size and no precompute"


class Registry:
    """The ops of some packages, by full name."""

    def __init__(
        self, packages: Iterable[OpPackage], installed: Callable[[], Iterable[OpPackage]] = tuple
    ) -> None:
        self.packages: dict[str, OpPackage] = {}
        self.ops: dict[str, OpInfo] = {}
        self.claims: dict[str, str] = {}
        """The full name of the op that each claimed TFLite op becomes."""
        self._installed = cache(lambda: list(installed()))
        for package in packages:
            self._add(package)
            for claim, full_name in _claims_of(package):
                self._claim(claim, full_name)
        self.named = [own for own in self.packages.values() if own.name != DEFAULT_PACKAGE]
        """The packages that were asked for, and not found installed."""
        self.patterns: dict[str, list[tuple[str, Pattern]]] = {}
        """For each root, the full name of each op that has a pattern for it, and that pattern."""
        for name, info in self.ops.items():
            for root, pattern in (info.patterns or {}).items():
                self.patterns.setdefault(self._root(name, root), []).append((name, pattern))

    def discover(self, *, claim: str | None = None, name: str | None = None) -> None:
        """Look among the installed packages for a custom op's claimant, or for one by its name.

        Nobody asked for these, so they get no other claim, and never replace a builtin.
        """
        if claim in self.claims or name in self.packages:
            return
        for package in self._installed():
            claimants = [op for claimed, op in _claims_of(package) if claimed == claim]
            is_shadowed = self.packages.get(package.name, package) is not package
            if (claimants or package.name == name) and not is_shadowed:
                self._add(package)
                for full_name in claimants:
                    self._claim(str(claim), full_name)

    def find_kernel(
        self, op: str, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Kernel:
        """Return the kernel that a stored name stands for."""
        for kernel in self.ops[op].kernels if op in self.ops else ():
            if kernel.name == name and kernel.accepts(outputs, inputs):
                return kernel
        raise PackageError(
            f"{op} has no kernel {name!r} for the operands that it was compiled with: "
            "compile the model again with this version of its package"
        )

    def _root(self, owner: str, root: str) -> str:
        name = root if "::" in root else f"{DEFAULT_PACKAGE}::{root}"
        roots = {op.removeprefix("q::QNN_").upper(): op for op in self.ops if is_public(op)}
        if name in roots.values() or not name.startswith("q::"):  # Its package may be absent.
            return name
        word = name.removeprefix("q::").removeprefix("QNN_").upper().replace("_", "")
        near = [key for key in roots if key.startswith(word)] or get_close_matches(word, roots, 1)
        hint = f" (did you mean {roots[near[0]]}?)" if near else ""
        raise PackageError(f"{owner} has a pattern for {root!r}, which is no built-in op{hint}")

    def _add(self, package: OpPackage) -> None:
        if self.packages.setdefault(package.name, package) is not package:
            raise PackageError(f"two different op packages are named {package.name!r}")
        self.ops |= package.ops

    def _claim(self, claim: str, full_name: str) -> None:
        if self.claims.setdefault(claim, full_name) != full_name:
            raise PackageError(
                f"{self.claims[claim]} and {full_name} both claim the TFLite op {claim!r}: "
                "give one of them claims=()"
            )


def is_public(op: str) -> bool:
    """Only the built-in package knows its ops beyond the `QNN_` ones."""
    return op.startswith("q::QNN_") or not op.startswith("q::")


def _claims_of(package: OpPackage) -> list[tuple[str, str]]:
    return [(claim, name) for name, info in package.ops.items() for claim in info.claimed_ops]
