"""The tool `csv_parser`."""

from __future__ import annotations

import csv
from typing import Annotated

from pydantic import Field
from toolbus import ToolError, tool

from .parser import Options, Table, parse

RowNumber = Annotated[int, Field(ge=0, le=1_000_000)]


@tool(
    version="1.2.0",
    tool_name="CSV Parser",
    category="data_access",
    tags=["csv", "tsv", "spreadsheet", "table"],
    examples=[
        {"intent": "turn this sheet into JSON", "parameters": {"text": "name,age\nAda,36"}},
        {
            "intent": "read tab-separated values that have no header",
            "parameters": {"text": "Ada\t36", "delimiter": "tab", "header_row": 0},
        },
    ],
    side_effects="pure",
)
def csv_parser(
    text: str,
    delimiter: str | None = None,
    header_row: RowNumber | None = None,
    header_rows: Annotated[int, Field(ge=1, le=10)] | None = None,
    footer_rows: RowNumber | None = None,
) -> Table:
    """Parse CSV text into rows, each an object of strings keyed by the header.

    Detects commas, semicolons, tabs and pipes, passes over empty rows, and sets apart a title above the header and
    totals or notes below the rows. A blank or missing header cell is named column_N, and a repeated one NAME_2. Where
    the layout is in doubt, the error says what to set.

    Args:
        text: The CSV itself, not a path or a URL.
        delimiter: One character, or "tab". Detected when left out.
        header_row: The header's row as a spreadsheet numbers it, from 1 and counting empty rows, or 0 if there is no
            header. Detected when left out.
        header_rows: How many rows the header has, such as 2 for names above units. They are joined into one name a
            column.
        footer_rows: How many of the last rows are no data, not counting empty ones. Detected when left out.
    """
    csv.field_size_limit(2**31 - 1)
    if delimiter in ("\\t", "tab"):
        delimiter = "\t"
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ToolError(f'`delimiter` is {delimiter!r}. Give one character, such as "," or ";", or "tab".')
    return parse(text, Options(delimiter, header_row, header_rows, footer_rows))
