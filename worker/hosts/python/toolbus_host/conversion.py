"""Converts a function's parameters and its result with pydantic, as their annotations say."""

from __future__ import annotations

import inspect
import json
import math
import typing
from collections import abc
from inspect import Parameter
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from .failures import HostError, InvalidParameters
from .numbers import parts_of
from .results import to_json_value
from .signature import is_plain

MAX_PROBLEMS = 20
GENERATORS = (abc.Generator, abc.Iterator, abc.AsyncGenerator, abc.AsyncIterator, abc.AsyncIterable)


class ParameterConverter:
    def __init__(self, parameters: list[Parameter]) -> None:
        try:
            self.adapter = adapter_for(parameters)
        except Exception as error:  # noqa: BLE001
            raise blame_parameter(parameters, error, adapter_for) from None

    def convert(self, values: dict[str, Any], has_long_numbers: bool, is_whole: bool) -> dict[str, Any]:
        """Returns each of the function's arguments by its name, those with defaults included."""
        try:
            return dict(self.adapter.validate_python(values))
        except ValidationError as error:
            problems = error.errors(include_url=False)
        # A strict date, enum or model takes its JSON form only from JSON text.
        if not has_long_numbers and any(is_type_error(problem["type"]) for problem in problems):
            try:
                return dict(self.adapter.validate_json(json.dumps(values)))
            except ValidationError as error:
                problems = error.errors(include_url=False)
        raise InvalidParameters(
            (path_within(values, problem["loc"], problem["type"])[is_whole:], problem["msg"])
            for problem in problems[:MAX_PROBLEMS]
        )


def is_type_error(kind: str) -> bool:
    return kind.endswith("_type") or kind == "is_instance_of"


def adapter_for(parameters: list[Parameter]) -> TypeAdapter[Any]:
    """Adapts a stand-in that has these parameters and returns its arguments."""

    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    by_name = [each if each.kind is each.VAR_KEYWORD else each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    collect.__signature__ = inspect.Signature(by_name)  # type: ignore[attr-defined]
    collect.__annotations__ = {each.name: each.annotation for each in by_name if each.annotation is not each.empty}
    return TypeAdapter(collect)  # type: ignore[arg-type]


def blame_parameter(
    parameters: list[Parameter], error: Exception, attempt: abc.Callable[[list[Parameter]], object]
) -> HostError:
    """Finds the first parameter for which `attempt` fails by itself."""
    for parameter in parameters:
        try:
            attempt([parameter])
        except Exception as own_error:  # noqa: BLE001
            subject = f"`{parameter.name}: {inspect.formatannotation(parameter.annotation)}`"
            return HostError(f"the parameter {subject} cannot be given as JSON. {remedy_for(own_error)}")
    return HostError(f"the parameters cannot be given as JSON. {remedy_for(error)}")


def remedy_for(error: Exception) -> str:
    if getattr(error, "code", None) in ("schema-for-unknown-type", "invalid-for-json-schema"):
        return "Use types that pydantic knows, such as a model, a dataclass or toolbus.File, in it and in its fields"
    return error.message if isinstance(error, PydanticUserError) else f"{type(error).__name__}: {error}"


def path_within(value: Any, location: tuple[int | str, ...], kind: str) -> list[object]:
    """Leaves out the steps by which pydantic names a member of a union, since the parameters have no such field."""
    path: list[object] = []
    for number, step in enumerate(location, 1):
        is_field = isinstance(value, dict) and step in value
        if is_field or isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
            path.append(step)
        elif number == len(location) and kind.startswith("missing"):
            path.append(step)
    return path


class ResultConverter:
    def __init__(self, annotation: Any) -> None:
        if typing.get_origin(annotation) in GENERATORS:
            annotation = list[(*typing.get_args(annotation), Any)[0]]  # type: ignore[misc]
        self.is_plain = is_plain(annotation)
        # Inside a tuple even a model takes this setting, by which a DataFrame and its like get to `to_json_value`.
        config = ConfigDict(arbitrary_types_allowed=True)
        self.adapter: TypeAdapter[Any] = TypeAdapter(tuple[annotation], config=config)

    def convert(self, result: Any) -> object:
        if self.is_plain or isinstance(result, (bytes, bytearray)):
            return result
        return dump(self.adapter.serializer, (list(result) if isinstance(result, abc.Iterator) else result,))[0]


def dump(serializer: Any, value: Any) -> Any:
    """Gives the JSON form that pydantic gives, unless that would lose a value in a field of the type `Any`."""
    # A serializer may use up an iterator, so it runs twice only if something might be lost, to see if that is written.
    if find_loss(value, set()) and (loss := find_loss(serializer.to_python(value, warnings=False), set())):
        raise HostError(f"the result holds {loss}")
    return serializer.to_python(value, mode="json", fallback=to_json_value, warnings=False)


def find_loss(value: Any, seen: set[int]) -> str | None:
    if isinstance(value, float):
        return "an infinity, which has no JSON form" if math.isinf(value) else None
    if isinstance(value, (str, int)) or id(value) in seen:
        return None
    if type(value).__name__ == "NaTType":
        return "a NaT, which pydantic cannot write: put None in its place"
    if isinstance(value, dict) and not all(type(key) is str for key in value):
        keys = to_jsonable_python(dict.fromkeys(value), fallback=to_json_value)
        if len(keys) < len(value):
            return "a mapping in which two keys are the same as text"
    seen.add(id(value))
    return next(filter(None, (find_loss(inner, seen) for _, inner in parts_of(value))), None)
