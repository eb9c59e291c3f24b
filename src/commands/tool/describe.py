"""Prints the manifest for a function, from its signature, its docstring and its file's imports."""

from __future__ import annotations

import ast
import json
import re
import sys
from itertools import compress
from pathlib import Path
from typing import Any

TYPES = {
    "string": "str Path date datetime UUID",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
    "array": "list List Sequence Iterable tuple Tuple set Set",
    "object": "dict Dict Mapping",
}
PLACEHOLDERS = {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "null": None}
# Where conda-forge's name is not the module's.
PACKAGES = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "matplotlib": "matplotlib-base",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
SECTION = r"(?m)^(?:(?:Args|Arguments|Parameters|Returns|Raises|Examples?):?$|:param |:return)"


def name_of(node: ast.expr) -> str:
    return ast.unparse(node).rsplit(".", 1)[-1]


def literal(node: ast.expr | None) -> list[Any]:
    """Holds the value, if the node is one that JSON can say."""
    try:
        return [json.loads(json.dumps(ast.literal_eval(node), allow_nan=False))] if node else []
    except (TypeError, ValueError):
        return []


def schema_of(node: ast.expr | None, classes: dict[str, ast.ClassDef]) -> dict[str, Any]:
    """An annotation that it does not know allows anything."""
    if node is None:
        return {}
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return schema_of(ast.parse(node.value, mode="eval").body, classes)
    if isinstance(node, ast.BinOp):
        return either([schema_of(side, classes) for side in (node.left, node.right)])
    if isinstance(node, ast.Subscript):
        inner = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return generic(node.value, inner, classes)
    if name_of(node) in classes:
        return typed_dict(
            classes[name_of(node)], {name: each for name, each in classes.items() if name != name_of(node)}
        )
    return next(({"type": kind} for kind, names in TYPES.items() if name_of(node) in names.split()), {})


def generic(outer: ast.expr, inner: list[ast.expr], classes: dict[str, ast.ClassDef]) -> dict[str, Any]:
    name = name_of(outer)
    if name == "Literal":
        return {"enum": [value for each in inner for value in literal(each)]}
    if name in ("Annotated", "Required", "NotRequired"):
        return schema_of(inner[0], classes)
    parts, schema = [schema_of(each, classes) for each in inner], schema_of(outer, classes)
    if name in ("Optional", "Union"):
        return either(parts + [{"type": "null"}] * (name == "Optional"))
    if schema and parts and parts[-1] and name.lower() != "tuple":
        schema["items" if schema["type"] == "array" else "additionalProperties"] = parts[-1]
    return schema


def either(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    return {"anyOf": schemas} if all(schemas) else {}


def typed_dict(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> dict[str, Any]:
    fields = {name_of(each.target): each.annotation for each in node.body if isinstance(each, ast.AnnAssign)}
    is_total = all(literal(keyword.value) != [False] for keyword in node.keywords)
    marks = {name: name_of(kind.value) if isinstance(kind, ast.Subscript) else "" for name, kind in fields.items()}
    required = [name for name, mark in marks.items() if mark == "Required" or (is_total and mark != "NotRequired")]
    properties = {name: schema_of(kind, classes) for name, kind in fields.items()}
    return {"type": "object", "required": required, "properties": properties}


def parameters_of(arguments: ast.arguments, classes: dict[str, ast.ClassDef]) -> dict[str, Any]:
    positional = arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + [*arguments.defaults, *arguments.kw_defaults]
    every = positional + arguments.kwonlyargs
    # The worker passes that one, unless its annotation says that it is plain data.
    is_own = [each.arg != "context" or bool(schema_of(each.annotation, classes)) for each in every]
    every, defaults = [*compress(every, is_own)], [*compress(defaults, is_own)]
    if len(every) == 1 and (
        every[0].arg in ("parameters", "params") or name_of(every[0].annotation or ast.Name("")) in classes
    ):
        return {"type": "object", **schema_of(every[0].annotation, classes)}
    schema: dict[str, Any] = {"type": "object", "required": [], "properties": {}}
    for argument, default in zip(every, defaults):
        value = next(iter(literal(default)), None)
        given = {} if value is None else {"default": value}
        schema["properties"][argument.arg] = {**schema_of(argument.annotation, classes), **given}
        schema["required"] += [argument.arg] * (default is None)
    return schema if arguments.kwarg else {**schema, "additionalProperties": False}


def explanation(name: str, docstring: str) -> str | None:
    """In Google's, Sphinx's or NumPy's style."""
    starts = [rf"^( +){name}(?: \(.*?\))?:", rf"^():param (?:\S+ )?{name}:", rf"^(){name} :.*"]
    found = (re.search(rf"(?m){start}(.*(?:\n\1 +\S.*)*)", docstring) for start in starts)
    return next((" ".join(match[2].split()) for match in found if match), None)


def placeholder(schema: dict[str, Any]) -> Any:
    if "enum" in schema or "anyOf" in schema:
        return schema["enum"][0] if "enum" in schema else placeholder(schema["anyOf"][0])
    if schema.get("type") == "object":
        return {name: placeholder(schema["properties"][name]) for name in schema.get("required", [])}
    if schema.get("type") == "array":
        return [placeholder(schema.get("items", {}))]
    return PLACEHOLDERS[schema.get("type", "string")]


def packages_of(module: ast.Module, folder: Path) -> list[str]:
    names = [alias.name for node in ast.walk(module) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in ast.walk(module) if isinstance(node, ast.ImportFrom) and not node.level]
    own = {path.stem for path in folder.iterdir()} | sys.stdlib_module_names
    outside = sorted({PACKAGES.get(top, top) for top in (name.split(".")[0] for name in names) if top not in own})
    return ["python=3.12", *outside] if outside else []


def as_yaml(fields: dict[str, Any], depth: int = 0) -> str:
    text = ""
    for name, value in fields.items():
        is_block = isinstance(value, dict) and value and depth < 2
        shown = "\n" + as_yaml(value, depth + 1) if is_block else f" {json.dumps(value, ensure_ascii=False)}\n"
        text += f"{'  ' * depth}{name}:{shown}"
    return text


def describe(file: Path, function: str, tool_id: str) -> str:
    module = ast.parse(file.read_bytes(), str(file))
    functions = {each.name: each for each in module.body if isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef))}
    if function not in functions:
        sys.exit(f"{file} has no function `{function}`; it has: {', '.join(functions) or 'none'}")
    if functions[function].args.posonlyargs:
        sys.exit(f"parameters arrive as keywords, so `{function}` cannot have a `/` in its signature")
    classes = {each.name: each for each in module.body if isinstance(each, ast.ClassDef)}
    classes = {name: each for name, each in classes.items() if "TypedDict" in map(name_of, each.bases)}
    docstring = ast.get_docstring(functions[function]) or ""
    schema = parameters_of(functions[function].args, classes)
    for name, about in schema.get("properties", {}).items():
        if text := explanation(name, docstring):
            about["description"] = text
    description = " ".join(re.split(SECTION, docstring)[0].split()) or f"Calls {function}."
    run = {"kind": "python", "handler": f"{file.name}:{function}", "packages": packages_of(module, file.parent)}
    rest = {"parameters_schema": schema, "examples": [{"parameters": placeholder(schema)}], "run": run}
    return (
        as_yaml({"tool_id": tool_id, "description": description})
        + "# pure or read lets a call be retried and cached.\nside_effects: write\n"
        + as_yaml(rest)
    )


if __name__ == "__main__":
    if not hasattr(sys, "stdlib_module_names"):
        sys.exit("reading a function needs Python 3.10 or later")
    try:
        print(describe(Path(sys.argv[1]), *sys.argv[2:]), end="")
    except (OSError, SyntaxError) as error:
        sys.exit(f"cannot read {sys.argv[1]}: {error}")
