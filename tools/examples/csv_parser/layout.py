"""Finds a table's header and footer. Where two readings are likely, it stops and names the parameter that decides."""

from __future__ import annotations

import re
from decimal import Decimal, InvalidOperation

from toolbus import ToolError

from .cells import Row, holds_values, is_value, kind, kinds_in

SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 100
MAX_FOOTER_ROWS = 10
TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt|合計|合计):?", re.IGNORECASE)


def guess_header(rows: list[Row]) -> int:
    """The header's index in `rows`: the first, unless what stands above a later row looks like a title."""
    for at in range(1, min(len(rows) - 1, MAX_TITLE_ROWS + 1)):
        if is_value(rows[at - 1].cells[0]):
            break
        if is_header_under_title(rows[:at], rows[at], rows[at + 1 : at + SAMPLE_ROWS]):
            return at
    return 0


def is_header_under_title(above: list[Row], row: Row, below: list[Row]) -> bool:
    if is_comment(row) or any(is_value(cell) and kind(cell) != "year" for cell in row.cells):
        return False
    if all(map(is_comment, above)) and (len(above) > 1 or above[0].width < row.width):
        return True
    widest_above = max(title.width for title in above)
    if row.width == 1:
        is_one_column = all(len(each.cells) == 1 for each in [*above, row, *below])
        return is_one_column and is_set_apart(above[-1], row, below) and names_values(row, below)
    if row.width <= widest_above or 2 * sum(len(data.cells) > widest_above for data in below) <= len(below):
        return False
    # Several cells could be a header with a ragged row under it, so that takes more evidence.
    return widest_above == 1 or is_set_apart(above[-1], row, below) or names_values(row, below)


def is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#") and (row.width == 1 or row.cells[0].startswith(("# ", "##")))


def is_set_apart(title: Row, row: Row, below: list[Row]) -> bool:
    """An empty row says nothing in a file that has one after every row."""
    return row.number - title.number > (below[0].number - row.number if below else 1)


def names_values(row: Row, below: list[Row]) -> bool:
    """Whether the row has words above a column of values, and no value but years that head other numbers."""
    kinds = [kind(cell) for cell in row.cells]
    for column, own in enumerate(kinds):
        if own not in ("blank", "words") and (own != "year" or kinds_in(below, column) == {"year"}):
            return False
    return any(own in ("words", "year") and holds_values(below, column) for column, own in enumerate(kinds))


def find_header(rows: list[Row], delimiter: str) -> int:
    """The header's index in `rows`, where no other reading is likely."""
    at = guess_header(rows)
    if at > 0:
        check_title(rows[:at], rows[at], rows[at + 1 : at + SAMPLE_ROWS], delimiter)
    if len(rows) > at + 2 and is_group_names(rows[at], rows[at + 1], rows[at + 2 : at + SAMPLE_ROWS]):
        at += 1
    below = rows[at + 1 : at + SAMPLE_ROWS]
    check_is_no_data(rows[at], below)
    if len(below) > 1:
        check_header_has_one_row(rows[at], below[0], below[1:])
    return at


def check_title(above: list[Row], header: Row, below: list[Row], delimiter: str) -> None:
    """A line without any delimiter could also be the header of one column whose cells hold that character."""
    title = above[-1]
    is_even = header.width > 2 and len(below) > 1 and all(len(row.cells) == len(header.cells) for row in below)
    if (
        len(above) > 1
        or len(title.cells) > 1
        or is_comment(title)
        or is_set_apart(title, header, below)
        or names_values(header, below)
        or (is_even and delimiter in ",\t")
    ):
        return
    raise ToolError(
        f"Row {title.number} ({show(title)}) could be a title, or the header of one column whose cells hold "
        f"{delimiter!r}. Set `header_row` to {header.number} if it is a title, or to {title.number} if it is the header."
    )


def is_group_names(upper: Row, lower: Row, below: list[Row]) -> bool:
    """Whether `upper` only names groups of the columns, each of which `lower` names."""
    names_each = len(set(lower.filled)) == lower.width >= upper.width
    return names_each and len(set(upper.filled)) < lower.width and names_values(lower, below)


def check_is_no_data(header: Row, below: list[Row]) -> None:
    numbers = [cell for cell in header.filled if is_value(cell)]
    if len(numbers) > 2 and numbers == [str(count) for count in range(len(numbers))]:
        return  # Columns numbered from 0, as pandas names them.
    is_like_data = False
    for column, cell in enumerate(header.cells):
        if holds_values(below, column) and (kind(cell) == "words" or (column == 0 and not cell.strip())):
            return
        if kind(cell) == "year":
            is_like_data |= kinds_in(below, column) == {"year"}
        elif is_value(cell):
            is_like_data |= not below or kind(cell) in kinds_in(below, column)
    if is_like_data:
        raise ToolError(
            f"Row {header.number} ({show(header)}) looks like data, and not like names of columns. Set `header_row` "
            f"to 0 if there is no header, to {header.number} if that row is the header, or to the header's own row."
        )


def check_header_has_one_row(header: Row, second: Row, below: list[Row]) -> None:
    if any(is_value(cell) and kind(cell) != "year" for cell in second.cells):
        return
    has_only_names = not any(map(is_value, second.cells)) and names_values(second, below)
    gaps = [column for column in range(1, second.width) if not header.cell(column)]
    fills_gaps = bool(gaps) and len(header.cells) >= second.width and all(map(second.cell, gaps))
    follows_title = len(header.cells) == 1 and (is_set_apart(header, second, below) or is_comment(header))
    if has_only_names or follows_title or (fills_gaps and not is_like_rows(second, below)):
        raise ToolError(
            f"Row {second.number} ({show(second)}) could be data, the names of the columns, or more of the header, "
            f"such as units. Set `header_row` to {header.number} if it is data, or to {second.number} if it has "
            f"the names. If both rows are the header, set `header_row` to {header.number} and `header_rows` to 2."
        )


def is_like_rows(row: Row, below: list[Row]) -> bool:
    """Whether one of its cells is repeated further down its column, as a name would not be."""
    return any(cell.strip() and cell.strip() == other.cell(n) for n, cell in enumerate(row.cells) for other in below)


def join_header(rows: list[Row]) -> list[str]:
    """One name for each column. In any row but the last, a name also covers the blank cells on its right."""
    width = max(len(row.cells) for row in rows)
    parts: list[list[str]] = [[] for _ in range(width)]
    for row in rows:
        group = ""
        for column in range(width):
            is_covered = row is not rows[-1] and rows[-1].cell(column)
            group = row.cell(column) or (group if is_covered else "")
            parts[column].append(group)
    return [" ".join(filter(None, names)) for names in parts]


def count_footer(header: list[str], rows: list[Row]) -> int:
    """How many of the last rows are notes under an empty row, and a row of totals."""
    end = len(rows)
    if len(header) > 1:
        for at in range(len(rows) - 1, max(0, len(rows) - 1 - MAX_FOOTER_ROWS), -1):
            if rows[at].width > 1 or is_value(rows[at].cells[0]):
                break
            is_apart = rows[at].number - rows[at - 1].number > (rows[1].number - rows[0].number if at > 1 else 1)
            if (is_apart or is_comment(rows[at])) and rows[at - 1].width > 1:
                end = at
        if end > 1 and is_total(rows[end - 1], rows[: end - 1], len(rows) - end + 1):
            end -= 1
    return len(rows) - end


def is_total(last: Row, rows: list[Row], footer_rows: int) -> bool:
    label = last.filled[0]
    place = [cell.strip() for cell in last.cells].index(label)
    columns = [column for column, cell in enumerate(last.cells) if kind(cell) in ("number", "year")]
    # Where other rows have that word too, it is one of the data's own categories.
    if not TOTAL.fullmatch(label) or not columns or any(row.cell(place) == label for row in rows):
        return False
    if any(adds_up(rows, last, column, point) for column in columns for point in ".,"):
        return True
    raise ToolError(
        f"Row {last.number} ({show(last)}) could be a row of totals, but it is not the sum of the rows above it. "
        f"Set `footer_rows` to {footer_rows} to set it apart, or to {footer_rows - 1} if it is data."
    )


def adds_up(rows: list[Row], last: Row, column: int, point: str) -> bool:
    def number(row: Row) -> Decimal:
        return Decimal(re.sub(rf"[^\d{point}-]", "", row.cell(column)).replace(",", ".") or "0")

    try:
        return sum(map(number, rows)) == number(last)
    except InvalidOperation:
        return False


def show(row: Row) -> str:
    cells = ", ".join(repr(cell[:30]) for cell in row.filled[:3])
    return f"{cells}, ..." if len(row.filled) > 3 else cells
