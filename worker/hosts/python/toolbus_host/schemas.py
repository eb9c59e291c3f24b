"""Makes a tool's description and JSON Schemas from its function, with pydantic and docstring_parser."""

from __future__ import annotations

import functools
import inspect
import json
from inspect import Parameter
from typing import Any

import docstring_parser
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError

from .conversion import ResultConverter, adapter_for, blame_parameter, remedy_for
from .failures import HostError
from .function import ToolFunction
from .signature import is_plain

# A result may hold values of these classes, which `results.to_json_value` knows.
RESULT_CLASSES = {"DataFrame", "Series", "Index", "ndarray", "generic", "Timestamp", "MappingView", "BytesIO"}
RESULT_CLASSES |= {"bytearray", "memoryview", "range", "Iterator"}
SCHEMA_KEYWORDS = ("items", "additionalProperties", "propertyNames", "contains", "not", "contentSchema")
SCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")


class ParameterSchemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        encoded = super().encode_default(dft)
        try:
            json.dumps(encoded, allow_nan=False)
        except ValueError as error:
            raise PydanticSerializationError(str(error)) from None
        return encoded

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default that has no JSON form is left out. A member of a union is not, since no caller could give it."""
        if kind == "skipped-choice":
            self.handle_invalid_for_json_schema({"type": "any"}, detail)


class ResultSchemas(ParameterSchemas):
    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        if RESULT_CLASSES & {kind.__name__ for kind in schema["cls"].__mro__}:
            return {}
        return super().is_instance_schema(schema)

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        """Each model says for itself whether its fields are written by their aliases."""
        outer = self.by_alias
        if schema["type"] in ("model", "dataclass", "typed-dict"):
            self.by_alias = bool(schema.get("config", {}).get("serialize_by_alias"))
        try:
            return super().generate_inner(schema)
        finally:
            self.by_alias = outer


def describe_function(function: ToolFunction) -> dict[str, Any]:
    """Returns the fields of a manifest that the function itself says."""
    documented = function.function
    while isinstance(documented, functools.partial):
        documented = documented.func
    docstring = docstring_parser.parse(inspect.getdoc(documented) or "")
    parameters = parameters_schema(function)
    remarks = {each.arg_name: each.description for each in docstring.params if each.description}
    for each in function.parameters:
        for note in getattr(each.annotation, "__metadata__", ()):
            if isinstance(note, str):
                remarks[each.name] = note
    for name, about in parameters.get("properties", {}).items():
        if name in remarks:
            about.setdefault("description", " ".join(remarks[name].split()))
    return {
        "description": (docstring.description or "").strip() or None,
        "parameters_schema": parameters,
        "result_schema": result_schema(function) or None,
    }


def parameters_schema(function: ToolFunction) -> dict[str, Any]:
    for each in function.parameters:
        if each.kind is each.VAR_POSITIONAL:
            raise HostError(f"parameters arrive by name, so a tool cannot take `*{each.name}`: take a list")

    def generate(parameters: list[Parameter]) -> dict[str, Any]:
        return adapter_for(parameters).json_schema(schema_generator=ParameterSchemas)

    try:
        schema = generate(function.parameters)
    except Exception as error:  # noqa: BLE001
        raise blame_parameter(function.parameters, error, generate) from None
    if function.whole_name:
        return {"type": "object", **simplify(schema["properties"][function.whole_name], schema)}
    return simplify(schema, schema)


def result_schema(function: ToolFunction) -> dict[str, Any]:
    annotation = function.signature.return_annotation
    if annotation is Parameter.empty or not (function.is_converted or is_plain(annotation)):
        return {}
    try:
        adapter = ResultConverter(annotation).adapter
        schema = adapter.json_schema(mode="serialization", by_alias=False, schema_generator=ResultSchemas)
    except Exception as error:  # noqa: BLE001
        name = inspect.formatannotation(annotation)
        raise HostError(f"the result `{name}` cannot be written as JSON. {remedy_for(error)}") from None
    result = simplify(schema["prefixItems"][0], schema)
    # Bytes by themselves become an artifact.
    return {} if any(each.get("format") == "binary" for each in [result, *result.get("anyOf", [])]) else result


def simplify(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Writes each definition out where it is used, which more models and forms can read. A recursive one is kept."""
    definitions = root.get("$defs", {})
    recursive: list[str] = []

    def expand(schema: Any, enclosing: tuple[str, ...]) -> Any:
        if not isinstance(schema, dict):
            return schema
        # A discriminator's mapping names definitions, and `oneOf` says the same without it.
        own = {key: value for key, value in schema.items() if key not in ("$defs", "discriminator")}
        for key, value in own.items():
            if key in SCHEMA_KEYWORDS:
                own[key] = expand(value, enclosing)
            elif key in SCHEMA_LIST_KEYWORDS:
                own[key] = [expand(each, enclosing) for each in value]
            elif key in SCHEMA_MAP_KEYWORDS:
                own[key] = {name: expand(each, enclosing) for name, each in value.items()}
        if own.get("writeOnly"):  # This is how pydantic marks a secret.
            own["x-sensitive"] = True
        name = str(own.get("$ref", "")).rpartition("/")[2]
        if name in enclosing and name not in recursive:
            recursive.append(name)
        if name not in definitions or name in recursive:
            return own
        del own["$ref"]
        written_out = expand(definitions[name], (*enclosing, name))
        written_out.pop("title", None)
        return {**written_out, **own}

    simple: dict[str, Any] = expand(schema, ())
    # The list may grow while it is read.
    for name in recursive:
        simple.setdefault("$defs", {})[name] = expand(definitions[name], (name,))
    return simple
