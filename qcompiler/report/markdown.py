"""Markdown in which a model's own text stays text."""

import re
from collections.abc import Sequence

from qcompiler.report.text import printable


def code(text: str) -> str:
    """Return a code span, inside which nothing is markup, a link or a mention."""
    shown = printable(text)
    fence = "`" * (max(map(len, re.findall("`+", shown)), default=0) + 1)
    return f"{fence} {shown} {fence}" if "`" in shown else f"`{shown}`"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header, and all columns but the first go right. Cells are markup."""
    rule = ["---", *["--:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))
