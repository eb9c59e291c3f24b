"""Writes a tool's schemas as a short Python signature, for a model to read."""

from __future__ import annotations

import json
import keyword
from typing import Any

MAX_DEPTH = 5
# The most parts of one schema that are looked at, since references can multiply without end.
MAX_VISITS = 2000
MAX_FIELDS = 60
MAX_CHOICES = 20
MAX_DESCRIPTION_CHARACTERS = 1000
MAX_REMARK_CHARACTERS = 160
MAX_SHAPE_CHARACTERS = 3500
INDENT = "    "
SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
REMARKED_KEYWORDS = ("format", "minimum", "maximum", "pattern", "default")


def write_stub(tool: dict[str, Any], is_attribute: bool) -> str:
    """`is_attribute` says that `tools` does not use the tool's name for something else."""
    tool_id = tool["tool_id"]
    writer = TypeWriter(tool.get("parameters_schema") or {})
    schema = writer.resolve(writer.root)
    fields = schema.get("properties") or {}
    if not is_attribute or not all(map(is_name, [tool_id, *fields])):
        head = f"tools.call({quote(tool_id)}, {bound(writer.write(schema) if schema else '{}')})"
    elif fields:
        head = f"tools.{tool_id}(\n{bound(writer.write_fields(schema, 0, (), as_keywords=True))}\n)"
    elif schema.get("additionalProperties") is False:
        head = f"tools.{tool_id}()"
    elif schema.get("anyOf") or schema.get("oneOf"):
        head = f"tools.call({quote(tool_id)}, {bound(writer.write(schema))})"
    else:
        head = f"tools.{tool_id}(**parameters)"
    result_schema = tool.get("result_schema") or {}
    result = bound(TypeWriter(result_schema).write(result_schema))
    if result in ("Any", "dict"):
        result += "  # The result's shape is unknown: print one before you rely on its fields."
    lines = [f"# {one_line(tool.get('description') or tool_id, MAX_DESCRIPTION_CHARACTERS)}"]
    if tool.get("side_effects"):
        lines.append(f"# Side effects: {tool['side_effects']}")
    return "\n".join([*lines, f"{head} -> {result}"])


class TypeWriter:
    """Writes the parts of one schema as types. An object is written like a dict, with a type for each value."""

    def __init__(self, root: object) -> None:
        self.root = root
        self.visits = 0

    def resolve(self, schema: Any, depth: int = 0) -> dict[str, Any]:
        """Merges a schema with what its `$ref` and `allOf` name."""
        self.visits += 1
        if not isinstance(schema, dict) or depth > MAX_DEPTH or self.visits > MAX_VISITS:
            return {}
        parts = [self.follow(schema["$ref"])] if "$ref" in schema else []
        resolved = [self.resolve(part, depth + 1) for part in [*parts, *schema.get("allOf", ())]]
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        merged: dict[str, Any] = {}
        for part in [*resolved, own]:
            earlier = merged
            merged = {**earlier, **part}
            if "properties" in earlier and "properties" in part:
                merged["properties"] = {**earlier["properties"], **part["properties"]}
            if "required" in earlier and "required" in part:
                merged["required"] = [*earlier["required"], *part["required"]]
        return merged

    def follow(self, reference: str) -> object:
        from urllib.parse import unquote

        if reference != "#" and not reference.startswith("#/"):
            return None
        target: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target

    def write(self, given: Any, depth: int = 0, enclosing: tuple[str, ...] = ()) -> str:
        """`enclosing` holds the references that lead here, by which a recursive type is noticed."""
        reference = given.get("$ref") if isinstance(given, dict) else None
        if reference in enclosing or self.visits > MAX_VISITS or len(enclosing) > 2 * MAX_DEPTH:
            return "..."
        if reference:
            enclosing = (*enclosing, reference)
        schema = self.resolve(given)
        if "const" in schema or "enum" in schema:
            return write_choices([schema["const"]] if "const" in schema else schema["enum"])
        members = schema.get("anyOf") or schema.get("oneOf")
        if members and "properties" not in schema:
            options = [self.write(member, depth, (*enclosing, "a union")) for member in members[:MAX_CHOICES]]
            if len(members) > MAX_CHOICES:
                options.append("...")
        else:
            options = [self.write_kind(kind, schema, depth, enclosing) for kind in kinds_of(schema)]
        return " | ".join(dict.fromkeys(options)) or "Any"

    def write_kind(self, kind: str, schema: dict[str, Any], depth: int, enclosing: tuple[str, ...]) -> str:
        if kind == "string" and schema.get("format") == "toolbus-artifact":
            return "ArtifactReference"
        if kind == "array":
            items = schema.get("prefixItems") or schema.get("items")
            if isinstance(items, list):
                return f"[{', '.join(self.write(item, depth, enclosing) for item in items[:MAX_CHOICES])}]"
            return f"list[{self.write(items, depth, enclosing)}]" if items else "list"
        if kind != "object":
            return SCALARS.get(kind, "Any")
        if not schema.get("properties"):
            values = schema.get("additionalProperties")
            return f"dict[str, {self.write(values, depth, enclosing)}]" if isinstance(values, dict) else "dict"
        if depth >= MAX_DEPTH:
            return "{...}"
        return f"{{\n{self.write_fields(schema, depth, enclosing, as_keywords=False)}\n{INDENT * depth}}}"

    def write_fields(self, schema: dict[str, Any], depth: int, enclosing: tuple[str, ...], as_keywords: bool) -> str:
        required = schema.get("required", ())
        # The required fields come first, so that a cut spares them.
        fields = sorted(schema["properties"].items(), key=lambda field: field[0] not in required)
        lines = []
        for name, field in fields[:MAX_FIELDS]:
            written = self.write(field, depth + 1, enclosing)
            if as_keywords:
                line = f"{name}: {written}" if name in required else f"{name}: {written} = ..."
            else:
                line = f"{quote(name)}: {written if name in required else f'NotRequired[{written}]'}"
            lines.append(f"{line},{write_remark(self.resolve(field))}")
        if len(fields) > MAX_FIELDS:
            lines.append(f"# {len(fields) - MAX_FIELDS} more fields are left out.")
        return "\n".join(INDENT * (depth + 1) + line for line in lines)


def kinds_of(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type")
    if declared:
        return [declared] if isinstance(declared, str) else list(declared)
    if "properties" in schema:
        return ["object"]
    return ["array"] if "items" in schema else []


def write_choices(values: list[object]) -> str:
    written = [one_line(repr(value), MAX_REMARK_CHARACTERS) for value in values[:MAX_CHOICES]]
    if len(values) > MAX_CHOICES:
        written.append(f"... {len(values) - MAX_CHOICES} more")
    return f"Literal[{', '.join(written)}]"


def write_remark(schema: dict[str, Any]) -> str:
    parts = [schema["description"]] if schema.get("description") else []
    parts += [f"({name} {schema[name]!r})" for name in REMARKED_KEYWORDS if schema.get(name) is not None]
    remark = " ".join(one_line(part, MAX_REMARK_CHARACTERS) for part in parts)
    return f"  # {remark}" if remark else ""


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_line(text: str, max_characters: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= max_characters else f"{line[:max_characters]}…"


def bound(shape: str) -> str:
    if len(shape) <= MAX_SHAPE_CHARACTERS:
        return shape
    kept = shape[:MAX_SHAPE_CHARACTERS]
    whole_lines = kept.rpartition("\n")[0]
    return f"{whole_lines or kept}\n{INDENT}# The rest is left out.\n"
