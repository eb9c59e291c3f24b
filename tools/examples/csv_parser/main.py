"""Reads CSV text, as spreadsheets and people write it, into rows keyed by the header."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

BAD_INPUT = 64
DELIMITERS = ",;\t|"
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 10
SEP_LINE = re.compile(r'("?)sep=([^\r\n])\1[,;\t]*(?:\r\n|\r|\n|\Z)', re.IGNORECASE)
CODE_FENCE = re.compile(r"\s*```\w*[ \t]*\r?\n(.*\n)```\s*", re.DOTALL)
NUMBER_OR_DATE = re.compile(r"[-+($€£]*\d[\d\s.,:/'-]*[%)$€£]?")
YEAR = re.compile(r"(19|20)\d\d")


class BadInput(Exception):
    """The caller can correct this, and the message says how."""


class Row(NamedTuple):
    number: int  # As a spreadsheet shows it: from 1, counting empty rows.
    cells: list[str]

    @property
    def width(self) -> int:
        """The position of the last cell that is not blank."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def parse(text: str, delimiter: str | None, header_row: int | None) -> dict[str, object]:
    text = text.lstrip("\ufeff")
    if "\0" in text:
        raise BadInput("`text` holds NUL characters, so it is binary or misread UTF-16. Send it decoded, as CSV.")
    fenced = CODE_FENCE.fullmatch(text)
    if fenced:
        text = fenced[1]
    declared = SEP_LINE.match(text)
    if declared:
        text = text[declared.end() :]
        delimiter = delimiter or declared[2]
    delimiter = delimiter or detect_delimiter(text, header_row)

    rows = list(read(text, delimiter, strict=True))
    if header_row == 0 or (header_row is None and not rows):
        return {"rows": keyed([], rows)}
    at = find_header(rows, header_row)
    if at is None:
        raise BadInput(
            f"`header_row` is {header_row}, but that row is empty or past the end. "
            "Count rows from 1, empty ones included, or leave `header_row` out."
        )
    result: dict[str, object] = {"rows": keyed(rows[at].cells, rows[at + 1 :])}
    if at > 0:
        result["above_header"] = [row.cells[: row.width] for row in rows[:at]]
    return result


def read(text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    """Yields the rows that are not blank."""
    # A first line typed as `a, b, c` shows that the space belongs to the delimiter.
    first = next((line for line in re.finditer(r"[^\r\n]+", text) if delimiter in line[0]), None)
    spaced = first is not None and first[0].count(delimiter) == first[0].count(delimiter + " ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for number, cells in enumerate(reader, 1):
            if any(cell.strip() for cell in cells):
                yield Row(number, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        fault = "is never closed" if "end of data" in str(error) else "has text after its closing quote"
        raise BadInput(
            f"A quoted cell in the row that starts on line {line} {fault} (the delimiter is {delimiter!r}). "
            'Quote the whole cell and double each quote inside it, as in "5"" nail".'
        ) from error


def detect_delimiter(text: str, header_row: int | None) -> str:
    """Picks the delimiter under which most rows are as wide as the header."""
    scores: dict[str, tuple[int, bool, int]] = {}
    for delimiter in (candidate for candidate in DELIMITERS if candidate in text):
        rows = list(islice(read(text, delimiter, strict=False), SAMPLE_ROWS + (header_row or 0)))
        at = find_header(rows, header_row or None)
        if at is None or len(rows[at].cells) < 2:
            continue
        if at > 0 and delimiter != "," and rows[at].width == 2 and f"{delimiter} " in text and "," not in text:
            continue  # One column of prose, such as "late; call back".
        width = len(rows[at].cells)
        fitting = sum(len(row.cells) == width for row in rows[at:])
        # Tabs are rare inside cells, and a sheet with semicolons has commas in its numbers.
        likely = delimiter == "\t" or (delimiter == ";" and has_decimal_commas(rows[at + 1 :]))
        scores[delimiter] = (fitting, likely, width)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise BadInput(f"Both {best[0]!r} and {best[1]!r} split this text evenly. Set `delimiter` to the right one.")
    return best[0] if best else ","


def has_decimal_commas(rows: list[Row]) -> bool:
    with_comma = [cell for row in rows for cell in row.cells if "," in cell]
    return bool(with_comma) and all(is_value(cell) for cell in with_comma)


def find_header(rows: list[Row], header_row: int | None) -> int | None:
    """The header's index in `rows`: the first, unless what stands above a later row is plainly a title."""
    if header_row is not None:
        return next((at for at, row in enumerate(rows) if row.number == header_row), None)
    for at in range(1, min(len(rows), MAX_TITLE_ROWS + 1)):
        if is_header_under_title(rows[:at], rows[at], rows[at + 1 : at + SAMPLE_ROWS]):
            return at
    return 0 if rows else None


def is_header_under_title(above: list[Row], row: Row, below: list[Row]) -> bool:
    widest_above = max(title.width for title in above)
    if not below or row.width <= widest_above or any(is_value(title.cells[0]) for title in above):
        return False
    if any(is_value(cell) and not YEAR.fullmatch(cell.strip()) for cell in row.cells):
        return False
    if 2 * sum(len(data.cells) > widest_above for data in below) <= len(below):
        return False
    if widest_above == 1:
        return True
    # Several cells could be a header with a ragged row under it, so that takes more evidence.
    set_apart = row.number > above[-1].number + 1
    labels_over_values = not any(map(is_value, row.cells)) and any(map(is_value, below[0].cells))
    return set_apart or labels_over_values


def is_value(cell: str) -> bool:
    return NUMBER_OR_DATE.fullmatch(cell.strip()) is not None


def keyed(header: list[str], rows: list[Row]) -> list[dict[str, str]]:
    """Every row gets every named column. Cells beyond the header stay with the rows that have them."""
    names = column_names(header, max((len(row.cells) for row in rows), default=0))
    columns = [
        n
        for n, label in enumerate(header)
        if label.strip() or any(n < len(row.cells) and row.cells[n].strip() for row in rows)
    ]
    records = []
    for row in rows:
        cells = row.cells + [""] * (len(header) - len(row.cells))
        record = {names[n]: cells[n] for n in columns}
        if len(cells) > len(header):
            record.update((names[n], cells[n]) for n in range(len(header), row.width if header else len(cells)))
        records.append(record)
    return records


def column_names(header: list[str], width: int) -> list[str]:
    """Distinct names: `column_3` for a blank or missing label, `name_2` for a repeated one."""
    labels = [label.strip() for label in header] + [""] * (width - len(header))
    taken = set(labels)  # An invented name never displaces a real one.
    seen: set[str] = set()
    uses: dict[str, int] = {}
    names = []
    for position, label in enumerate(labels, 1):
        name = base = label or f"column_{position}"
        if not label or label in seen:
            while name in taken:
                uses[base] = uses.get(base, 1) + 1
                name = f"{base}_{uses[base]}"
        seen.add(label)
        taken.add(name)
        names.append(name)
    return names


def main() -> int:
    parameters = json.load(sys.stdin.buffer)
    text, delimiter, header_row = (parameters.get(name) for name in ("text", "delimiter", "header_row"))
    csv.field_size_limit(2**31 - 1)
    try:
        if delimiter in ("\\t", "tab"):
            delimiter = "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
            raise BadInput(f'`delimiter` is {delimiter!r}. Give one character, such as "," or ";", or "tab".')
        result = parse(text, delimiter, None if header_row is None else int(header_row))
    except BadInput as error:
        print(error, file=sys.stderr)
        return BAD_INPUT
    sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False, separators=(",", ":")).encode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
