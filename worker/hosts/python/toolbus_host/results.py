"""Writes what a function returns as JSON. A value keeps its meaning, or the call fails."""

from __future__ import annotations

import importlib
import io
import json
import math
import os
import sys
from collections import deque
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

from toolbus import File

from .failures import HostError
from .tables import convert_table

ENCODER = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))
COLLECTIONS = (list, tuple, set, frozenset, range, deque, KeysView, ValuesView, ItemsView, Iterator)


def encode(result: object) -> bytes:
    """Half a surrogate pair stays in the JSON as its escape, for which the worker refuses the result."""
    try:
        return ENCODER.encode(result).encode(errors="backslashreplace")
    except (TypeError, ValueError):
        pass
    return ENCODER.encode(to_json_value(result)).encode(errors="backslashreplace")


def to_json_value(value: Any) -> object:
    """Recognises types by their names and methods, so that it imports none of their libraries."""
    kinds = {kind.__name__ for kind in type(value).__mro__}
    if value is None or kinds & {"NAType", "NaTType"}:
        return None
    if isinstance(value, float):
        if math.isinf(value):
            raise HostError("the result holds an infinity, which has no JSON form")
        return None if math.isnan(value) else value
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return dict(zip(check_keys(value), map(to_json_value, value.values())))
    if isinstance(value, (File, bytes, bytearray, memoryview, io.BytesIO)):
        return store_file(value)
    if isinstance(value, io.StringIO):
        return value.getvalue()
    if isinstance(value, COLLECTIONS) and not isinstance(value, io.IOBase):
        return [to_json_value(item) for item in value]
    return to_json_value(convert_known_type(value, kinds))


def check_keys(mapping: Mapping[Any, Any]) -> list[str]:
    """Returns the keys as text."""
    keys = [key if isinstance(key, str) else ENCODER.encode(key) for key in map(to_json_value, mapping)]
    if len(set(keys)) < len(keys):
        raise HostError("the result holds a mapping in which two keys are the same as text")
    return keys


def convert_known_type(value: Any, kinds: set[str]) -> object:
    if kinds & {"DataFrame", "Series"}:
        return convert_table(value, kinds)
    if hasattr(value, "isoformat") and "timedelta" not in kinds:
        return value.isoformat()
    if hasattr(value, "tolist") and "longdouble" not in kinds:
        # In nanoseconds, times would come out as bare integers.
        unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(getattr(getattr(value, "dtype", None), "kind", ""))
        return (value.astype(unit) if unit else value).tolist()
    if "timedelta" in kinds:
        return value.total_seconds()
    if kinds & {"Decimal", "UUID", "PurePath", "Period", "Interval"}:
        return str(value)
    if "Enum" in kinds:
        return value.value
    if hasattr(value, "__pydantic_serializer__"):
        return importlib.import_module("toolbus_host.conversion").dump(value.__pydantic_serializer__, value)
    if hasattr(value, "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in sys.modules["dataclasses"].fields(value)}

    def refuse(_: object) -> object:
        raise HostError(f"the result holds a {type(value).__name__}, which has no JSON form")

    # pydantic knows a few more types, such as URLs and IP addresses.
    pydantic_core = sys.modules.get("pydantic_core")
    return pydantic_core.to_jsonable_python(value, fallback=refuse) if pydantic_core else refuse(value)


def store_file(value: Any) -> dict[str, object]:
    """Puts a file in $TOOLBUS_OUT, from where the worker stores it, and returns the reference that it will have."""
    if not isinstance(value, File):
        value = File(data=value.getvalue() if isinstance(value, io.BytesIO) else bytes(value), name="result.bin")
    content = value.read_bytes()
    stem, extension = os.path.splitext(value.name)
    name = value.name
    number = 1
    while os.path.exists(path := os.path.join(os.environ["TOOLBUS_OUT"], name)) and File(path).read_bytes() != content:
        number += 1
        name = f"{stem}-{number}{extension}"
    with open(path, "wb") as file:
        file.write(content)
    return {"$artifact": importlib.import_module("hashlib").sha256(content).hexdigest(), "name": name}
