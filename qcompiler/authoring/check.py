"""Holds each op of a package against its reference, and finds the smallest case that fails.

A case first runs plainly: untiled, in one slice. Then one thing at a time is varied, so that a
difference names its own cause.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import product
from typing import NamedTuple

from qcompiler.authoring.bench import Bench, Setup
from qcompiler.authoring.findings import CheckReport, Fault, Finding, Inapplicable, Mistake
from qcompiler.authoring.halos import Halos
from qcompiler.authoring.sample import QUANTIZATIONS, Sample, cases_of
from qcompiler.errors import CheckError, OptionError
from qcompiler.passes.qhpi.conversions import SOURCE_TYPES
from qcompiler.qhpi import (
    DEFAULT_PACKAGE,
    AnyLayout,
    Array,
    Case,
    ElementType,
    Kernel,
    Layout,
    OpInfo,
    OpPackage,
    OutputDef,
    Resource,
    Shape,
    Signature,
    Storage,
)
from qcompiler.running.packages import PackageSource, load_packages, registry_of
from qcompiler.targets import load_target
from qcompiler.tflite.schema import OPERATORS

SHAPES: Sequence[Shape] = (
    (1, 1, 1, 1),
    (2, 3, 5, 2),
    (1, 70, 3, 4),
    (1, 2, 70, 7),
    (1, 8, 8, 32),
    (1, 4, 4, 96),
    (1, 26, 19, 40),
)
"""Less than a block, whole blocks, and several with a ragged end along each dimension."""
_THREADS = (3, 6)
_COMPOSITES = (
    "scaled_dot_product_attention",
    "rms_norm",
    "group_norm",
    "l2_norm",
    "update_kv_cache",
)
_KNOWN_OPS = {*OPERATORS, *(f"odml.{name}" for name in _COMPOSITES)}


def check_package(
    package: PackageSource,
    *,
    shapes: Iterable[Shape] = SHAPES,
    target: str | os.PathLike[str] = "sm8650",
    op_packages: Sequence[PackageSource] = (),
) -> CheckReport:
    """Check every op of a package. Raises CheckError, whose `report` has the findings.

    `op_packages` are those whose ops the package's rewrites create.
    """
    __tracebackhide__ = True
    own, machine, report = load_packages(package), load_target(target).machine, CheckReport()
    if not machine.tcm_bytes:
        raise OptionError(f"{target} has no TCM, and so no tiles to check: choose an NPU")
    everyone = registry_of([*own, *op_packages]).packages
    ordered = sorted(map(tuple, shapes), key=math.prod)
    for checked in own:
        others = [p for name, p in everyone.items() if name not in (checked.name, DEFAULT_PACKAGE)]
        launched: set[tuple[str, str]] = set()
        for name, info in checked.ops.items():
            _check_claims(name, info, report)
            if info.reference or info.cases:
                bench = Bench(checked, name, others, machine)
                if finding := _Search(name, bench, checked).first_finding(ordered):
                    report.findings.append(finding)
                else:
                    report.runs[name] = bench.runs
                launched |= bench.launched
            elif info.claimed_ops:
                advice = "give it a reference, or claims=() if only rewrites create it"
                report.findings.append(Finding(name, Mistake.UNCHECKED, advice))
            elif info.patterns:
                advice = "give it cases with a graph that its patterns match"
                report.findings.append(Finding(name, Mistake.UNCHECKED, advice))
        report.remarks += [
            f"{name}: no case reached its kernel {kernel.name}"
            for name, info in checked.ops.items()
            for kernel in info.kernels
            if (name, kernel.name) not in launched and not report.findings
        ]
    if not (report.runs or report.findings):
        report.findings.append(Finding(own[0].name, Mistake.UNCHECKED, "no op has a reference"))
    if report.findings:
        causes = (finding.cause for finding in report.findings if finding.cause)
        raise CheckError(str(report), report) from next(causes, None)
    return report


def _check_claims(name: str, info: OpInfo, report: CheckReport) -> None:
    """A custom op may have any name, so only a near miss of a known one is surely a mistake."""
    for claim in sorted({*info.claimed_ops} - _KNOWN_OPS) if info.claims else ():
        near = get_close_matches(claim, _KNOWN_OPS, 1, cutoff=0.85)
        if near and (claim.isupper() or claim.startswith("odml")):
            problem = f"it claims {claim!r} (did you mean {near[0]}?)"
            report.findings.append(Finding(name, Mistake.UNKNOWN_CLAIM, problem))
            continue
        near = [op for op in _KNOWN_OPS if op.replace("_", "") == claim.replace("_", "").upper()]
        hint = f"; the builtin is {near[0]}" if near else ""
        report.doubts.append(
            f"{name}: {claim!r} is no builtin, so it claims a custom op or a composite{hint}"
        )


class _Failure(NamedTuple):
    fault: Fault
    setups: Sequence[Setup]
    """The plain one, and then the one that fails if that is another."""
    case: str


class _Search:
    def __init__(self, name: str, bench: Bench, package: OpPackage) -> None:
        self._name = name
        self._bench = bench
        self._info = bench.info
        self._helpers = [
            i for i in package.ops.values() if i is bench.info or _rewrites(bench.info)
        ]
        """The ops of the package that may have a part in this one."""
        self._excuse = "cases gives none"

    def first_finding(self, shapes: Sequence[Shape]) -> Finding | None:
        for shape, element in product(shapes, self._types()):
            x = OutputDef(element, shape, QUANTIZATIONS[element])
            try:
                cases = cases_of(self._info, x)
            except Fault as fault:
                return self._finding(x, _Failure(fault, (), f"{element.name}{list(shape)}"))
            for number, case in enumerate(cases):
                if failure := self._examine(case):
                    return self._finding(*self._shrunk(x, number, failure))
        if not self._bench.runs:
            return Finding(self._name, Mistake.UNCHECKED, f"no case ran: {self._excuse}")
        return None

    def _finding(self, x: OutputDef, failure: _Failure) -> Finding:
        fault, case = failure.fault, "\n    ".join([failure.case, *map(str, failure.setups[-1:])])
        return Finding(self._name, fault.mistake, str(fault), x.shape, case, fault.__cause__)

    def _examine(self, case: Case, only: Sequence[Setup] = ()) -> _Failure | None:
        try:
            sample = Sample(self._info, case)
        except Fault as fault:
            shapes = [list(getattr(operand, "shape", ())) for operand in case.inputs]
            return _Failure(fault, (), f"inputs of the shapes {shapes}")
        except Inapplicable as reason:
            self._excuse = str(reason)
            return None
        for plain, *varied in [only] if only else self._series(sample):
            expected = [output.real for output in sample.outputs]
            for setup in (plain, *varied):
                try:
                    results = self._run(sample, setup, expected, is_plain=setup is plain)
                except Fault as fault:
                    return _Failure(fault, [*dict.fromkeys((plain, setup))], str(sample))
                except Inapplicable as reason:
                    self._excuse = str(reason)
                    if setup is plain:
                        break
                    if setup.is_tiled:
                        problem = f"the whole op compiles, but not its tiles: {reason}"
                        refused = Fault(Mistake.TILED_DIFFERS, problem)
                        return _Failure(refused, (plain, setup), str(sample))
                if setup is plain:
                    expected = results
        return None

    def _run(
        self, sample: Sample, setup: Setup, expected: Sequence[Array], is_plain: bool
    ) -> list[Array]:
        halos = Halos(sample, self._info.tile_output)
        try:
            results = self._bench.run(sample, setup, halos)
            if difference := sample.difference(results, expected, is_strict=not is_plain):
                raise Fault(Mistake.WRONG_RESULT if is_plain else _blame(setup), difference)
        except Fault as fault:
            # A kernel that lacks its halo may show it in any of several ways.
            is_of_callback = fault.mistake in (Mistake.NEGATIVE_COST, Mistake.LEGALIZER_SHRINKS)
            if setup.is_tiled and not is_of_callback and (shortfall := halos.shortfall()):
                raise Fault(Mistake.SHORT_HALO, shortfall) from fault.__cause__
            raise
        return results

    def _shrunk(self, x: OutputDef, number: int, failure: _Failure) -> tuple[OutputDef, _Failure]:
        """Make one dimension after another smaller, for as long as the same mistake shows."""
        candidates = _smaller(x)
        while candidate := next(candidates, None):
            try:
                cases = cases_of(self._info, candidate)[number : number + 1]
            except Fault:
                continue
            found = self._examine(cases[0], failure.setups) if cases else None
            if found and found.fault.mistake == failure.fault.mistake:
                x, failure, candidates = candidate, found, _smaller(candidate)
        return x, failure

    def _types(self) -> list[ElementType]:
        usual = [ElementType.QUINT8, ElementType.FLOAT16]
        asked = {kernel.inputs[0].element_type for kernel in self._info.kernels if kernel.inputs}
        taken = {SOURCE_TYPES.get(element, element) for element in asked}
        is_open = ElementType.ANY in taken or _rewrites(self._info) or not taken & {*QUANTIZATIONS}
        return [e for e in QUANTIZATIONS if e in taken or (is_open and e in usual)]

    def _series(self, sample: Sample) -> Iterator[list[Setup]]:
        """Yield each plain setup with its variations."""
        kernels = self._info.kernels
        for kernel in [None, *kernels] if kernels[1:] else [None]:
            for layout in _layouts(sample, [kernel] if kernel else kernels[:1]):
                plain = Setup(kernel, layout)
                yield [plain, *self._variations(plain, sample)]

    def _variations(self, plain: Setup, sample: Sample) -> Iterator[Setup]:
        kernels = [kernel for info in self._helpers for kernel in info.kernels]
        if any(k.multithreaded or k.resources == Resource.EXCLUSIVE for k in kernels):
            yield from (plain._replace(threads=count) for count in _THREADS)
        if in_place := any(kernel.source_destructive for kernel in kernels):
            yield plain._replace(in_place=True)
        if any(kernel.precompute and kernel.function for kernel in kernels):
            yield plain._replace(uses_native_calls=False)
        if any(info.build_tile for info in self._helpers):
            shape = sample.outputs[min(self._info.tile_output, len(sample.outputs) - 1)].real.shape
            for dim, size in enumerate(shape):
                if size > 1:
                    counts = (3, *[1] * (len(shape) - dim - 1))
                    yield plain._replace(tile_counts=(1,) * (4 - len(counts)) + counts)
            if math.prod(shape) > 1:
                yield plain._replace(tile_counts=(2, 2, 2, 2), threads=2, in_place=in_place)


def _rewrites(info: OpInfo) -> bool:
    return bool(info.early_rewrite or info.late_rewrite or not info.kernels)


def _blame(setup: Setup) -> Mistake:
    if setup.is_tiled:
        return Mistake.TILED_DIFFERS
    if setup.threads > 1:
        return Mistake.SLICES_DIFFER
    return Mistake.IN_PLACE_DIFFERS if setup.in_place else Mistake.TWIN_DIFFERS


def _layouts(sample: Sample, kernels: Sequence[Kernel]) -> Iterable[AnyLayout]:
    """Return the layouts in which a kernel may find the computed inputs."""
    found: list[AnyLayout] = []
    for kernel in kernels:
        signatures = kernel.input_signatures(len(sample.inputs)) if kernel.inputs else ()
        for operand, signature in zip(sample.inputs, signatures, strict=False):
            if operand.is_constant or signature.layout == Layout.SHAPE_ONLY:
                continue
            found.append(signature.layout_for(operand.definition))
            if signature.layout == Layout.ANY and signature.storage != Storage.DIRECT:
                crouton = Signature(storage=Storage.INDIRECT).layout_for(operand.definition)
                found += [crouton, Layout.WIDE_CROUTON_2X2]
    return dict.fromkeys(found or [Layout.FLAT_4])


def _smaller(x: OutputDef) -> Iterator[OutputDef]:
    for dim, size in enumerate(x.shape):
        for length in sorted({1, size // 2, size - size // 4, size - 1} - {0, size}):
            yield x.with_shape((*x.shape[:dim], length, *x.shape[dim + 1 :]))
