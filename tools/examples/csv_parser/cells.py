"""Rows of cells, and what kind of thing a cell holds. The kinds only find the table's parts: no value is changed."""

from __future__ import annotations

import re
from typing import NamedTuple

# The first that fits a cell is its kind.
KINDS = {
    "blank": re.compile(r"|[-–—?.]+|#?n/?a|nan|null|none|nil|unknown|missing|tb[ad]|\\n", re.IGNORECASE),
    "year": re.compile(r"(19|20)\d\d"),
    "date": re.compile(r"(\d{4}[-/]\d\d?([-/]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([ T]\d\d?:[\d:.+Z-]+)?"),
    "number": re.compile(r"[-+−($€£]*\.?\d[\d\s.,:/'-]*([eE][-+]?\d+)?[%)$€£]?"),
    "address": re.compile(r"[^\s@]+@[^\s@.]+\.\S+|https?://\S+"),
}
LONGEST_VALUE = 300


class Row(NamedTuple):
    number: int  # As a spreadsheet shows it: from 1, counting empty rows.
    cells: list[str]

    @property
    def width(self) -> int:
        """The position of the last cell that is not blank."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def cell(self, column: int) -> str:
        return self.cells[column].strip() if column < len(self.cells) else ""


def kind(cell: str) -> str:
    """One of `KINDS`, or `words`."""
    start = cell.strip()[:LONGEST_VALUE]
    return next((name for name, shape in KINDS.items() if shape.fullmatch(start)), "words")


def is_value(cell: str) -> bool:
    return kind(cell) not in ("blank", "words")


def kinds_in(rows: list[Row], column: int) -> set[str]:
    return {kind(row.cell(column)) for row in rows} - {"blank"}


def holds_values(rows: list[Row], column: int) -> bool:
    """Whether the column has numbers, dates or addresses, and no words."""
    kinds = kinds_in(rows, column)
    return bool(kinds) and "words" not in kinds
