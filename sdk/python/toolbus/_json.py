"""Reads and writes JSON without changing a number."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import json
import math
import uuid
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

# Python refuses to convert text with more digits than this to an int.
MAX_INT_DIGITS = 4300


def loads(text: str | bytes) -> Any:
    """A number that a float would change becomes a Decimal."""
    return json.loads(text, parse_float=_read_fraction, parse_int=_read_integer)


def _read_fraction(text: str) -> float | Decimal:
    number = float(text)
    return number if repr(number) == text or Decimal(repr(number)) == Decimal(text) else Decimal(text)


def _read_integer(text: str) -> int | Decimal:
    return int(text) if len(text) <= MAX_INT_DIGITS else Decimal(text)


def dumps(value: object) -> str:
    """The `json` module cannot write a Decimal as a number, so this walks the containers itself."""
    if isinstance(value, enum.Enum):
        return dumps(value.value)
    if isinstance(value, float) and not math.isfinite(value) or isinstance(value, Decimal) and not value.is_finite():
        raise ValueError(f"JSON has no form for the number {value}")
    if value is None or isinstance(value, (str, int, float)):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_write_key(key)}:{dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(dumps, value)) + "]"
    if isinstance(value, (set, frozenset)):
        # A call that is made again in another process must have the same parameters.
        return "[" + ",".join(sorted(map(dumps, value))) + "]"
    return dumps(_plain_form(value))


def _write_key(key: object) -> str:
    text = dumps(key)
    if text[0] in "[{":
        raise TypeError(f"JSON has no form for the key {key!r}")
    return text if text[0] == '"' else f'"{text}"'


def _plain_form(value: Any) -> object:
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    if hasattr(value, "to_reference"):
        return value.to_reference()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_file = isinstance(value, bytes) or hasattr(value, "__fspath__")
    hint = ": upload it, and pass the Artifact that `upload` returns" if is_file else ""
    raise TypeError(f"JSON has no form for a {type(value).__name__}{hint}")
