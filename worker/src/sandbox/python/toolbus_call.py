"""Imports a tool's function and calls it once: parameters from stdin, the result to stdout, prints to stderr."""

from __future__ import annotations

import importlib
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from toolbus_context import Context

BAD_INPUT = 64
CHANNEL = 3
ENCODER = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))


class Placeholder:
    """Stands among a function's arguments for a value that each call brings."""

    def __init__(self, name: str) -> None:
        self.name = name


CONTEXT = Placeholder("context")


class Tool:
    def __init__(self, description: str) -> None:
        handler, properties = json.loads(description)
        file, name = handler.split(":")
        folder, file = os.path.split(os.path.abspath(file))
        sys.path[:0] = dict.fromkeys([folder, os.getcwd()])
        module = os.path.splitext(file)[0]
        # A tool may well be called json.py.
        sys.modules.pop(module, None)
        self.function: Callable[..., Any] = getattr(importlib.import_module(module), name)
        self.whole_signature = inspect.signature(self.function)
        given = list(self.whole_signature.parameters.values())
        names = [each.name for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.takes_context = "context" in names and "context" not in properties
        own = [each for each in given if each.name != "context" or not self.takes_context]
        self.signature = self.whole_signature.replace(parameters=own)
        first = next(iter(self.signature.parameters.values()), None)
        self.takes_whole = (
            first is not None
            and first.kind is not first.VAR_KEYWORD
            and first.name not in properties
            and (len(self.signature.parameters) == 1 or first.name == "parameters")
        )
        self.bound_names: list[str] | None = None

    def warm_up(self) -> None:
        """Does what `call` does around the function, on no input."""
        with open(0, "rb", closefd=False), open(2, "wb", closefd=False):
            parameters = json.loads(b'{"a":1}')
        bound = self.signature.bind_partial()
        inspect.iscoroutine((bound.args, bound.kwargs))
        encode(parameters)

    def call(self, result_descriptor: int) -> None:
        with open(0, "rb", closefd=False) as stdin:
            parameters = json.load(stdin)
        result = self.start(parameters, read_context)
        if inspect.iscoroutine(result):
            result = importlib.import_module("asyncio").run(result)
        with open(result_descriptor, "wb") as stdout:
            stdout.write(encode(result))

    def start(self, parameters: Any, make_context: Callable[[], Context]) -> Any:
        """Calls the function, and returns its result or its coroutine."""
        try:
            values = {"parameters": parameters} if self.takes_whole else {**parameters}
            if list(values) != self.bound_names:
                self.positional, self.named = self.bind(list(values))
                self.bound_names = list(values)
        except TypeError as error:
            print(f"the parameters do not fit {self.signature}: {error}", file=sys.stderr)
            sys.exit(BAD_INPUT)
        context = make_context() if self.takes_context else None

        def fill(argument: object) -> object:
            # A default may be a lazy proxy, which `isinstance` would evaluate.
            if type(argument) is Placeholder:
                return context if argument is CONTEXT else values[argument.name]
            return argument

        return self.function(*map(fill, self.positional), **{name: fill(each) for name, each in self.named.items()})

    def bind(self, names: list[str]) -> tuple[tuple[object, ...], dict[str, object]]:
        """Gives the arguments for parameters of these names. That takes longer than a small function does."""
        given = {name: Placeholder(name) for name in names}
        bound = self.signature.bind(*given.values()) if self.takes_whole else self.signature.bind(**given)
        if self.takes_context:
            bound.apply_defaults()
            arguments, bound = bound.arguments, self.whole_signature.bind_partial()
            bound.arguments.update(arguments, context=CONTEXT)
        return bound.args, bound.kwargs


def read_context() -> Context:
    with open(os.environ["TOOLBUS_CONTEXT"], "rb") as file:
        return Context(file.read(), ask_on_channel)


def ask_on_channel(line: object) -> bytes:
    with open(CHANNEL, "wb", closefd=False) as channel:
        channel.write(encode(line) + b"\n")
    with open(CHANNEL, "rb", closefd=False) as channel:
        return channel.readline()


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
            raise ValueError("the result holds an infinity, which has no JSON form")
        return None if math.isnan(value) else value
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        fields = {str(to_json_value(key)): to_json_value(item) for key, item in value.items()}
        if len(fields) < len(value):
            raise ValueError("the result holds a mapping in which two keys are the same as text")
        return fields
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return [to_json_value(item) for item in value]
    return to_json_value(convert_known_type(value, kinds))


def convert_known_type(value: Any, kinds: set[str]) -> object:
    if kinds & {"DataFrame", "Series"} and hasattr(value, "index"):
        is_labelled = any(value.index.names) or value.index.dtype.kind != "i"
        if "Series" in kinds:
            return value.to_dict() if is_labelled else value.tolist()
        return (value.reset_index() if is_labelled else value).to_dict("records")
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
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    raise TypeError(f"the result holds a {type(value).__name__}, which has no JSON form")


def divert_stdout() -> int:
    """Sends what the tool prints to stderr, and returns a descriptor for the original stdout."""
    result_descriptor = os.dup(1)
    os.dup2(2, 1)
    return result_descriptor


def show_error(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Leaves out the host's own frames, and those with which it imports the tool."""
    while trace and (
        not trace.tb_frame.f_code.co_filename.startswith("/") or trace.tb_frame.f_globals.get("__name__") == "importlib"
    ):
        trace = trace.tb_next
    traceback.print_exception(kind, error, trace)


def main(description: str) -> None:
    sys.excepthook = show_error
    result_descriptor = divert_stdout()
    Tool(description).call(result_descriptor)
