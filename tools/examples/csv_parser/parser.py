"""Reads CSV text, as spreadsheets and people write it, into rows keyed by the header."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, NamedTuple, NotRequired, TypedDict

from pydantic import Field
from toolbus import ToolError

from .cells import Row, is_value, kind
from .layout import SAMPLE_ROWS, count_footer, find_header, guess_header, join_header, show

DELIMITERS = ",;\t|"
SEP_LINE = re.compile(r'("?)sep=([^\r\n])\1[,;\t]*(?:\r\n|\r|\n|\Z)', re.IGNORECASE)
CODE_FENCE = re.compile(r"\s*```\w*[ \t]*\r?\n(.*\n)```\s*", re.DOTALL)
# What Markdown and the shells of databases draw under a header.
RULE = re.compile(r":?-{2,}:?")
ROWS_NAMED = 5


class Options(NamedTuple):
    """What the caller has decided. The rest is detected."""

    delimiter: str | None = None
    header_row: int | None = None
    header_rows: int | None = None
    footer_rows: int | None = None


class Table(TypedDict):
    """Each field but `rows` is present only if it has anything in it."""

    rows: list[dict[str, str]]
    above_header: NotRequired[Annotated[list[list[str]], Field(description="The cells of the rows above the header.")]]
    footer: NotRequired[Annotated[list[list[str]], Field(description="The cells of the totals and notes at the end.")]]
    notes: NotRequired[Annotated[list[str], Field(description="Names the rows that do not fit the header.")]]


def parse(text: str, options: Options) -> Table:
    text = text.lstrip("\ufeff")
    if "\0" in text:
        raise ToolError("`text` holds NUL characters, so it is binary or misread UTF-16. Send it decoded, as CSV.")
    fenced = CODE_FENCE.fullmatch(text)
    if fenced:
        text = fenced[1]
    declared = SEP_LINE.match(text)
    if declared:
        text = text[declared.end() :]
        options = options._replace(delimiter=options.delimiter or declared[2])
    delimiter = options.delimiter or detect_delimiter(text, options.header_row)
    rows = list(read(text, delimiter, strict=True))

    above, header, rows = split_header(rows, delimiter, options)
    footer_rows = count_footer(header, rows) if options.footer_rows is None else options.footer_rows
    end = max(0, len(rows) - footer_rows)
    rows, footer = rows[:end], rows[end:]
    if header and options.delimiter is None:
        check_columns(header, rows, delimiter, options.header_row)

    result: Table = {"rows": keyed(header, rows)}
    if above:
        result["above_header"] = [row.cells[: row.width] for row in above]
    if footer:
        result["footer"] = [row.cells[: row.width] for row in footer]
    notes = list(describe_odd_rows(header, rows, delimiter)) if header else []
    if notes:
        result["notes"] = notes
    return result


def split_header(rows: list[Row], delimiter: str, options: Options) -> tuple[list[Row], list[str], list[Row]]:
    """The rows above the header, its names, and the rows below it."""
    if options.header_row == 0 or (options.header_row is None and not rows):
        return [], [], rows
    if options.header_row is None and options.header_rows is None:
        at: int | None = find_header(rows, delimiter)
    else:
        at = header_index(rows, options.header_row)
    if at is None:
        raise ToolError(
            f"`header_row` is {options.header_row}, but that row is empty or past the end. "
            "Count rows from 1, empty ones included, or leave `header_row` out."
        )
    if options.header_row is None and options.header_rows:
        # What looked like a title of several cells is then the header's upper part.
        highest = max(0, at - options.header_rows + 1)
        while at > highest and rows[at - 1].width > 1 and rows[at - 1].number + 1 == rows[at].number:
            at -= 1
    end = at + (options.header_rows or 1)
    return rows[:at], join_header(rows[at:end]), rows[end:]


def header_index(rows: list[Row], header_row: int | None) -> int | None:
    if header_row:
        return next((at for at, row in enumerate(rows) if row.number == header_row), None)
    return guess_header(rows) if rows else None


def read(text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    """Yields the rows that are not blank."""
    # A first line typed as `a, b, c` shows that the space belongs to the delimiter.
    first = next((line for line in re.finditer(r"[^\r\n]+", text) if delimiter in line[0]), None)
    spaced = first is not None and first[0].count(delimiter) == first[0].count(delimiter + " ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for number, cells in enumerate(reader, 1):
            row = Row(number, cells)
            is_rule = number == 2 and len(row.filled) > 1 and all(map(RULE.fullmatch, row.filled))
            if row.filled and not is_rule:
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        fault = "is never closed" if "end of data" in str(error) else "has text after its closing quote"
        raise ToolError(
            f"A quoted cell in the row that starts on line {line} {fault} (the delimiter is {delimiter!r}). "
            'Quote the whole cell and double each quote inside it, as in "5"" nail".'
        ) from error


def detect_delimiter(text: str, header_row: int | None) -> str:
    """Picks the delimiter under which most rows are as wide as the header."""
    scores: dict[str, tuple[int, bool, int]] = {}
    for delimiter in (candidate for candidate in DELIMITERS if candidate in text):
        rows = list(islice(read(text, delimiter, strict=False), SAMPLE_ROWS + (header_row or 0)))
        at = header_index(rows, header_row)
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
        raise ToolError(f"Both {best[0]!r} and {best[1]!r} split this text evenly. Set `delimiter` to the right one.")
    return best[0] if best else ","


def has_decimal_commas(rows: list[Row]) -> bool:
    with_comma = [cell for row in rows for cell in row.cells if "," in cell]
    return bool(with_comma) and all(is_value(cell) for cell in with_comma)


def check_columns(header: list[str], rows: list[Row], delimiter: str, header_row: int | None) -> None:
    """Stops where the header's width and the rows' leave the detected delimiter in doubt."""
    wider = [row for row in rows if row.width > len(header)]
    if wider and (len(header) == 1 or 2 * len(wider) > len(rows)):
        whole = ' If it is one column, set `delimiter` to "tab".' if len(header) == 1 else ""
        raise ToolError(
            f"Split at {delimiter!r}, row {wider[0].number} ({show(wider[0])}) has {wider[0].width} cells, and the "
            f"header has {len(header)}.{whole} If the header is further down, set `header_row`. To keep the cells "
            f"beyond the header as column_N, set `delimiter` to {delimiter!r}."
        )
    if len(header) > 1 or header_row is not None or len(rows) < 2:
        return
    for other in DELIMITERS.replace(delimiter, ""):
        split = [row.cells[0].split(other) for row in rows[-SAMPLE_ROWS:]]
        is_even = len(split[0]) > 1 and len({len(parts) for parts in split}) == 1
        if is_even and not all(part.startswith(" ") or kind(part) == "address" for each in split for part in each[1:]):
            raise ToolError(
                f"The header has one cell, but {other!r} splits every row under it evenly. If it is one column, set "
                f"`header_row` to the header's row. If not, also set `delimiter` to {other!r}."
            )


def describe_odd_rows(header: list[str], rows: list[Row], delimiter: str) -> Iterator[str]:
    """Names the rows that are returned as they stand, but may not be what they seem."""
    wider = [row.number for row in rows if row.width > len(header)]
    repeats = [row.number for row in rows if len(header) > 1 and [cell.strip() for cell in row.cells] == header]
    for numbers, what in (
        (wider, f"have more cells than the header, so a {delimiter!r} without quotes may have shifted their values"),
        (repeats, "repeat the header"),
    ):
        if numbers:
            more = f" and {len(numbers) - ROWS_NAMED} more" if len(numbers) > ROWS_NAMED else ""
            yield f"These rows {what}: {', '.join(map(str, numbers[:ROWS_NAMED]))}{more}."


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
