"""Reads JSON without changing a number. One that a float cannot hold is kept apart, until its type is known."""

from __future__ import annotations

import json
import math
import typing
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from .failures import InvalidParameters
from .signature import UNTYPED, stands_for

# A float keeps any decimal number of this many digits.
EXACT_DIGITS = 15
TOO_LONG = "the number is too large or has too many digits for a float: round it"


class LongNumber(Decimal):
    """A number that a float would change."""

    # Whether the text that was parsed last held one.
    has_been_read = False


class WrittenFloat(float):
    """A float that was written with other digits than Python gives it. pydantic makes a Decimal of these."""

    text: str

    def __str__(self) -> str:
        return self.text


def parse_fraction(text: str) -> float | LongNumber:
    number = float(text)
    if len(text) <= EXACT_DIGITS and "e" not in text and "E" not in text or repr(number) == text:
        return number
    exact = LongNumber(text)
    # Many programs print a float with 17 digits, such as 0.10000000000000001.
    digits = len(exact.as_tuple().digits)
    if exact in (Decimal(repr(number)), Decimal(f"{number:.{digits}g}")):
        return number
    LongNumber.has_been_read = True
    return exact


def parse_fraction_keeping_digits(text: str) -> float | LongNumber:
    number = parse_fraction(text)
    if isinstance(number, LongNumber) or repr(number) == text:
        return number
    written = WrittenFloat(number)
    written.text = text
    return written


PLAIN_DECODER = json.JSONDecoder(parse_float=parse_fraction)
CONVERTING_DECODER = json.JSONDecoder(parse_float=parse_fraction_keeping_digits)


def parse_parameters(text: bytes, is_converted: bool) -> tuple[Any, bool]:
    """Also returns whether the parameters hold a `LongNumber`."""
    LongNumber.has_been_read = False
    decoder = CONVERTING_DECODER if is_converted else PLAIN_DECODER
    return decoder.decode(text.decode()), LongNumber.has_been_read


def round_where_declared(value: Any, annotation: Any) -> Any:
    """Makes floats of the long numbers in a value whose plain type asks for floats and for nothing untyped."""
    leaves = list(leaf_types(annotation))
    if float not in leaves or any(leaf in (*UNTYPED, list, dict) for leaf in leaves):
        return value
    if isinstance(value, dict):
        return {key: round_where_declared(item, annotation) for key, item in value.items()}
    if isinstance(value, list):
        return [round_where_declared(item, annotation) for item in value]
    return float(value) if type(value) is LongNumber else value


def leaf_types(annotation: Any, enclosing: tuple[object, ...] = ()) -> Iterator[object]:
    inner = typing.get_args(annotation) or stands_for(annotation)
    if not inner:
        yield annotation
    elif annotation not in enclosing:
        for each in inner:
            yield from leaf_types(each, (*enclosing, annotation))


def refuse_long_numbers(value: Any) -> None:
    """Refuses the long numbers that no annotation has made a Decimal or a float of, and those that became infinite."""
    if paths := list(find_long_numbers(value, (), set())):
        raise InvalidParameters((path, TOO_LONG) for path in paths)


def find_long_numbers(value: Any, path: tuple[object, ...], seen: set[int]) -> Iterator[tuple[object, ...]]:
    if type(value) is LongNumber or isinstance(value, float) and math.isinf(value):
        yield path
    elif id(value) not in seen:
        seen.add(id(value))
        for step, inner in parts_of(value):
            yield from find_long_numbers(inner, (*path, step), seen)


def parts_of(value: Any) -> Iterable[tuple[object, object]]:
    """Gives what a container, a dataclass or a model holds, each with its key."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return enumerate(value)
    if hasattr(value, "__dataclass_fields__"):
        return [(name, getattr(value, name, None)) for name in value.__dataclass_fields__]
    if hasattr(value, "__pydantic_fields_set__"):
        return {**vars(value), **(value.__pydantic_extra__ or {})}.items()
    return ()
