"""Reads a function's signature: what its annotations are, which parameter takes the context, and what needs pydantic."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
import typing
from collections import abc
from inspect import Parameter
from typing import Any

import toolbus

from .failures import HostError

UNTYPED = (Parameter.empty, Any, object)
JSON_SCALARS = (str, int, float, bool, type(None))
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
# The value of one of these types is plain JSON if the types in its brackets are.
PLAIN_CONTAINERS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable, *UNIONS)
PLAIN_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
FIELD_QUALIFIERS = ("Required", "NotRequired", "ReadOnly")
PLAIN_WORDS = {"str", "int", "float", "bool", "None", "Any", "list", "dict"}
# Linters move these imports under `if TYPE_CHECKING`, where they never run.
WELL_KNOWN_NAMES = {**vars(typing), "Context": toolbus.Context, "File": toolbus.File, "Image": toolbus.Image}
KEEP_METADATA = {"include_extras": True} if hasattr(typing, "Annotated") else {}


def read_signature(function: Any) -> inspect.Signature:
    """Evaluates the annotations that are strings. A return annotation that cannot be evaluated is left out."""
    lazily: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        import annotationlib

        lazily = {"annotation_format": annotationlib.Format.FORWARDREF}
    signature = inspect.signature(function, **lazily)
    names = {**WELL_KNOWN_NAMES, **names_around(function)}
    parameters = []
    for parameter in signature.parameters.values():
        try:
            parameters.append(parameter.replace(annotation=evaluate(parameter.annotation, names)))
        except (NameError, AttributeError, TypeError) as error:
            if parameter.name != "context":
                raise HostError(
                    f"the annotation of `{parameter.name}` cannot be evaluated ({error}): "
                    "import its type at the top of the file, and not under `if TYPE_CHECKING`"
                ) from None
            parameters.append(parameter.replace(annotation=Parameter.empty))
    try:
        returned = evaluate(signature.return_annotation, names)
    except (NameError, AttributeError, TypeError):
        returned = Parameter.empty
    return signature.replace(parameters=parameters, return_annotation=returned)


def names_around(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return names_around(function.func)
    names: dict[str, Any] = getattr(function, "__globals__", None) or vars(inspect.getmodule(function) or typing)
    return {**names, **{each.__name__: each for each in getattr(function, "__type_params__", ())}}


def evaluate(annotation: Any, names: dict[str, Any]) -> Any:
    if annotation is Parameter.empty:
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, names, **KEEP_METADATA)["value"]  # type: ignore[arg-type]
    except SyntaxError:
        return Parameter.empty  # The annotation is a remark, and not a type.
    except TypeError:
        # Python 3.9 cannot evaluate `str | None`.
        if isinstance(annotation, str) and set(re.findall(r"\w+", annotation)) <= PLAIN_WORDS:
            return Parameter.empty
        raise


def takes_context(parameter: Parameter, properties: list[str] | None) -> bool:
    """`properties` are the names in a schema that was written by hand. Otherwise the signature is the schema."""
    if is_context_type(parameter.annotation):
        return True
    if parameter.name != "context" or parameter.default is not Parameter.empty or is_variadic(parameter):
        return False
    is_untyped = parameter.annotation in UNTYPED
    if properties is None:
        return is_untyped
    # A mapping, or a class of the author's, may be meant to describe the context. Text or a list cannot be.
    is_mapping = (typing.get_origin(parameter.annotation) or parameter.annotation) in PLAIN_MAPPINGS
    is_data = is_plain(parameter.annotation) and not (is_untyped or is_mapping or is_typed_dict(parameter.annotation))
    return "context" not in properties and not is_data


def is_context_type(annotation: Any) -> bool:
    if typing.get_origin(annotation) in UNIONS or hasattr(annotation, "__metadata__"):
        return any(map(is_context_type, typing.get_args(annotation)))
    return annotation is toolbus.Context


def is_variadic(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def needs_conversion(parameter: Parameter) -> bool:
    has_field = type(parameter.default).__name__ == "FieldInfo"
    return has_field or not is_plain(parameter.annotation)


def is_plain(annotation: Any, enclosing: tuple[object, ...] = ()) -> bool:
    """Whether the values of this type are just what JSON gives, so that they need no conversion."""
    if annotation in (*UNTYPED, *JSON_SCALARS, *enclosing):
        return True
    origin = typing.get_origin(annotation) or annotation
    inner = typing.get_args(annotation)
    if hasattr(annotation, "__metadata__"):
        return all(isinstance(each, str) for each in inner[1:]) and is_plain(inner[0], enclosing)
    if getattr(origin, "_name", None) == "Literal":
        return all(type(value) in JSON_SCALARS for value in inner)
    if origin in PLAIN_MAPPINGS:
        has_text_keys = not inner or inner[0] in (str, *UNTYPED) or isinstance(inner[0], typing.TypeVar)
        return has_text_keys and all(is_plain(each, enclosing) for each in inner[1:])
    if origin not in PLAIN_CONTAINERS and getattr(origin, "_name", None) not in FIELD_QUALIFIERS:
        meant = stands_for(origin)
        if meant is None:
            return False
        inner = (*inner, *meant)
    return all(is_plain(each, (*enclosing, annotation)) for each in inner)


def stands_for(annotation: Any) -> tuple[object, ...] | None:
    """The types behind a TypedDict, a NewType, an alias or a type variable."""
    if is_typed_dict(annotation):
        try:
            return tuple(typing.get_type_hints(annotation, **KEEP_METADATA).values())  # type: ignore[arg-type]
        except (NameError, TypeError):
            return None
    if isinstance(annotation, typing.TypeVar):
        return annotation.__constraints__ or (annotation.__bound__ or Any,)
    if type(annotation).__name__ == "TypeAliasType":
        return (evaluate(annotation.__value__, {**WELL_KNOWN_NAMES, **names_around(annotation)}),)
    return (annotation.__supertype__,) if hasattr(annotation, "__supertype__") else None


def is_typed_dict(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, dict) and hasattr(annotation, "__total__")
