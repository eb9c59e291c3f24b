"""Turns a DataFrame or a Series into rows, lists and mappings that keep every label."""

from __future__ import annotations

from typing import Any

from .failures import HostError


def convert_table(table: Any, kinds: set[str]) -> object:
    if not hasattr(table, "index"):  # It is of polars, whose rows have no labels.
        return table.to_dicts() if "DataFrame" in kinds else table.to_list()
    if "DataFrame" in kinds:
        return to_rows(table)
    if not has_labels(table.index):
        return table.tolist()
    if table.index.nlevels > 1:
        is_name_free = table.name is not None and table.name not in table.index.names
        return to_rows(table.to_frame(table.name if is_name_free else "value"))
    if not table.index.is_unique:
        raise HostError("the result holds a Series in which a label is repeated: return its reset_index()")
    return table.to_dict()


def has_labels(index: Any) -> bool:
    """Only an unnamed index that counts from 0 says nothing that the order of the rows does not."""
    if any(name is not None for name in index.names):
        return True
    return len(index) > 0 and (index.dtype.kind not in "iu" or index.tolist() != list(range(len(index))))


def to_rows(frame: Any) -> object:
    if frame.columns.nlevels > 1:
        names = [".".join(str(level) for level in column if level != "") for column in frame.columns]
        frame = frame.set_axis(names, axis="columns")
    if has_labels(frame.index):
        # `set_index(..., drop=False)` leaves a column that already holds the labels.
        is_a_column = frame.columns.is_unique and frame.index.name in frame.columns
        is_copy = is_a_column and frame[frame.index.name].tolist() == frame.index.tolist()
        frame = frame.reset_index(drop=is_copy, allow_duplicates=True)
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise HostError(f"the result holds a DataFrame with two columns called {repeated!r}: rename one")
    return frame.to_dict("records")
