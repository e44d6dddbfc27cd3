"""CSV as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Sequence

Rows = list[tuple[int, list[str]]]
"""Each row's line number, and its cells."""
_BEFORE_A_QUOTE = re.compile(r'[\xa0\u2007\u202f](?= ?")')
"""A no-break space, which would make the quote a part of the cell."""


def table_rows(text: str) -> Rows:
    """Leave out blank rows and comments."""
    lines = [line for line in text.split("\n") if line.strip()]
    # The delimiter is in most lines, while a title or a file's name may hold any other.
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;,|"}
    delimiter = max(counts, key=counts.__getitem__)
    if 2 * counts[delimiter] < len(lines):
        delimiter = " " if all(re.search(r"\.\w+\s+\S", line) for line in lines[1:][-2:]) else ","
    text = _BEFORE_A_QUOTE.sub(" ", text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, cells) for line, cells in rows if any(cells) and not _is_comment(cells)]


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith(("# ", "sep="))
