"""What `verify` returns."""

from typing import Any

import msgspec

from qcompiler.verifying.findings import Findings
from qcompiler.verifying.text import verification_text


class Verification(Findings):
    """`ok` is the verdict, and `str` gives the report."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain data for JSON, with None for each infinity."""
        names = ("ok", "first_difference", "first_overflow", "first_underflow")
        found = {name: getattr(self, name) for name in names}
        return dict(msgspec.json.decode(msgspec.json.encode(found | vars(self))))

    def __str__(self) -> str:
        return verification_text(self)
