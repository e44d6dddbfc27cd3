"""What a check of an op package can find, and its report."""

from dataclasses import dataclass, field
from enum import StrEnum


class Mistake(StrEnum):
    WRONG_RESULT = "the result differs from the reference"
    TILED_DIFFERS = "tiled differs from untiled"
    SHORT_HALO = "a halo is short"
    NEVER_WRITTEN = "an output element is never written"
    PADDING_RELIED_ON = "padding is relied on"
    LEGALIZER_SHRINKS = "a legalizer shrinks"
    NEGATIVE_COST = "a cost is negative"
    SLICES_DIFFER = "the result depends on the number of slices"
    IN_PLACE_DIFFERS = "the result changes when it overwrites the input"
    TWIN_DIFFERS = "the native call and the function differ"
    STRAY_WRITE = "a kernel writes outside its outputs"
    WRONG_SHAPE = "infer_shapes differs from the reference"
    CALLBACK_FAILS = "a callback fails"
    UNKNOWN_CLAIM = "a claim names no known op"
    UNCHECKED = "nothing could be checked"


class Fault(Exception):
    """A mistake, on its way up from where it was seen."""

    def __init__(self, mistake: Mistake, detail: str) -> None:
        super().__init__(detail)
        self.mistake = mistake


class Inapplicable(Exception):
    """The op does not take this case, which is no mistake."""


@dataclass(frozen=True)
class Finding:
    """The smallest case of an op that fails."""

    op: str
    mistake: Mistake
    detail: str
    shape: tuple[int, ...] = ()
    """Of the tensor that `cases` was given."""
    case: str = ""
    cause: BaseException | None = None
    """The author's own exception, if there was one."""

    def __str__(self) -> str:
        lines = [f"{self.op}: {self.mistake}", f"  {self.detail}"]
        return "\n".join([*lines, f"  smallest failing case: {self.case}"] if self.case else lines)


@dataclass
class CheckReport:
    runs: dict[str, int] = field(default_factory=dict)
    """For each op that passed, how many programs were compiled and run."""
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What the check did not reach."""
    doubts: list[str] = field(default_factory=list)
    """Claims that name no known op, and may yet be right."""

    def __str__(self) -> str:
        passed = [f"{op}: ok in {count} runs" for op, count in self.runs.items()]
        return "\n".join([*map(str, self.findings), *passed, *self.remarks, *self.doubts])
