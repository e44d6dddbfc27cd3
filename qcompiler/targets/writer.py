"""A target as the text of a file that stands alone."""

from typing import Any

import msgspec

from qcompiler.targets.reader import FORMAT_VERSION, GRADES, default_modes, figures_digest
from qcompiler.targets.target import Target


def target_text(target: Target) -> str:
    fields: dict[str, Any] = {"format": FORMAT_VERSION, "name": target.name, "title": target.title}
    if target.aliases:
        fields["aliases"] = target.aliases
    fields |= {"backend": target.backend, "architecture": target.architecture}
    figures = target.machine._asdict()
    for grade in GRADES:
        if own := {name: value for name, value in figures.items() if target.grades[name] == grade}:
            fields[grade] = own
    fields["cpu"] = target.cpu._asdict()
    if target.error:
        fields["error"] = target.error._asdict() | {"figures": figures_digest(target.machine)}
        if target.errors_by_kind:
            fields["error"]["by_kind"] = {k: e._asdict() for k, e in target.errors_by_kind.items()}
    usual = default_modes(target.backend)
    if modes := {name: m for name, m in target.performance_modes.items() if m != usual[name]}:
        fields["performance_modes"] = modes
    return msgspec.toml.encode(fields).decode()
