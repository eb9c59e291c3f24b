"""Calls a tool's function with a call's parameters, and encodes its result."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from toolbus import Context

from .failures import HostError, InvalidParameters
from .loading import import_lone_file, import_project_files
from .numbers import parse_parameters, refuse_long_numbers, round_where_declared
from .results import encode
from .signature import is_variadic, needs_conversion, read_signature, takes_context

if TYPE_CHECKING:
    from .conversion import ParameterConverter, ResultConverter


class Placeholder:
    """Stands among a function's arguments for a value that each call brings."""

    def __init__(self, name: str) -> None:
        self.name = name


CONTEXT = Placeholder("context")


class PydanticMissing(HostError):
    pass


def import_functions(handlers: list[str], properties: list[str] | None) -> dict[str, Any]:
    """Imports each handler's function. The tools of a project have no `properties`, and any other tool is alone."""
    files = [handler.partition(":")[0] for handler in handlers]
    modules = import_project_files(files) if properties is None else {files[0]: import_lone_file(files[0])}
    functions = {}
    for handler in handlers:
        file, _, name = handler.partition(":")
        if not callable(getattr(modules[file], name, None)):
            raise HostError(f"{file} has no function `{name}`")
        functions[handler] = getattr(modules[file], name)
    return functions


async def refuse_unfinished_calls(coroutine: Awaitable[Any], context: Context) -> Any:
    import asyncio

    result = await coroutine
    # A task that the function has just created makes its call in this turn of the loop.
    await asyncio.sleep(0)
    if context._unfinished_calls:
        raise HostError("the function returned before its calls of other tools had ended. Await each one")
    return result


class ToolFunction:
    """`properties` are the names in a schema that was written by hand. Otherwise the signature is the schema."""

    def __init__(self, function: Any, properties: list[str] | None) -> None:
        self.function = function
        self.whole_signature = read_signature(function)
        given = self.whole_signature.parameters.values()
        self.context_names = [each.name for each in given if takes_context(each, properties)]
        self.parameters = [each for each in given if each.name not in self.context_names]
        self.signature = self.whole_signature.replace(parameters=self.parameters)
        self.is_declared = hasattr(function, "__toolbus__")
        # The name of the parameter that takes the whole object, if one does.
        self.whole_name = None if properties is None or self.is_declared else self.find_whole_name(properties)
        self.is_converted = self.is_declared or any(map(needs_conversion, self.parameters))
        self.parameter_converter: ParameterConverter | None = None
        self.result_converter: ResultConverter | None = None
        self.bound_names: list[str] | None = None
        if self.is_converted:
            self.build_converters()

    def find_whole_name(self, properties: list[str]) -> str | None:
        first = next(iter(self.parameters), None)
        if first is None or first.kind is first.VAR_KEYWORD or first.name in properties:
            return None
        return first.name if len(self.parameters) == 1 or first.name == "parameters" else None

    def build_converters(self) -> None:
        try:
            from .conversion import ParameterConverter, ResultConverter
        except ImportError:
            typed = [f"`{each}`" for each in self.parameters if needs_conversion(each)]
            raise PydanticMissing(
                f"the tool's {typed[0] if typed else '@tool'} needs pydantic 2, which the tool does not have: "
                "register it again with `toolbus tool add`, or add `pip:pydantic` to its `run.packages`"
            ) from None
        named = [each for each in self.parameters if each.kind is not each.VAR_POSITIONAL]
        self.parameter_converter = ParameterConverter(named)
        if self.signature.return_annotation is not Parameter.empty:
            self.result_converter = ResultConverter(self.signature.return_annotation)

    def start(self, parameters: bytes, make_context: Callable[[], Context]) -> Any:
        """Calls the function, and returns its result or its coroutine."""
        values = self.read_arguments(parameters)
        if list(values) != self.bound_names:
            self.positional, self.named = self.bind(list(values))
            self.bound_names = list(values)
        context = make_context() if self.context_names else None

        def fill(argument: object) -> object:
            # A default may be a lazy proxy, which `isinstance` would evaluate.
            if type(argument) is Placeholder:
                return context if argument is CONTEXT else values[argument.name]
            return argument

        result = self.function(*map(fill, self.positional), **{name: fill(each) for name, each in self.named.items()})
        if inspect.isasyncgen(result):
            result = collect(result)
        if context is not None and inspect.iscoroutine(result):
            return refuse_unfinished_calls(result, context)
        return result

    def read_arguments(self, text: bytes) -> dict[str, Any]:
        parameters, has_long_numbers = parse_parameters(text, self.is_converted)
        values = {self.whole_name: parameters} if self.whole_name else parameters
        if not isinstance(values, dict):
            raise InvalidParameters([((), "must be an object")])
        if self.parameter_converter:
            converted = self.parameter_converter.convert(values, has_long_numbers, bool(self.whole_name))
        elif has_long_numbers:
            annotations = {each.name: each.annotation for each in self.parameters}
            of_others = next((each.annotation for each in self.parameters if each.kind is each.VAR_KEYWORD), Any)
            converted = {
                name: round_where_declared(value, annotations.get(name, of_others)) for name, value in values.items()
            }
        else:
            return values
        if has_long_numbers:
            # A default, such as an infinite limit, is not the caller's doing.
            given = {name: value for name, value in converted.items() if not self.is_default(name, value)}
            refuse_long_numbers(given.get(self.whole_name) if self.whole_name else given)
        return converted

    def is_default(self, name: str, value: object) -> bool:
        return name in self.signature.parameters and value is self.signature.parameters[name].default

    def bind(self, names: list[str]) -> tuple[tuple[object, ...], dict[str, object]]:
        """Gives the arguments for parameters of these names. That takes longer than a small function does."""
        given = {name: Placeholder(name) for name in names}
        by_position = [
            given.pop(each.name)
            for each in self.parameters
            if each.name in given
            and (each.kind is each.POSITIONAL_ONLY or is_variadic(each) and each.name == self.whole_name)
        ]
        try:
            bound = self.signature.bind(*by_position, **given)
        except TypeError as error:
            raise InvalidParameters([((), str(error))]) from None
        if self.context_names:
            bound.apply_defaults()
            arguments, bound = bound.arguments, self.whole_signature.bind_partial()
            bound.arguments.update(arguments, **dict.fromkeys(self.context_names, CONTEXT))
        return bound.args, bound.kwargs

    def encode_result(self, result: object) -> bytes:
        return encode(self.result_converter.convert(result) if self.result_converter else result)


async def collect(generator: Any) -> list[object]:
    return [item async for item in generator]
