"""Imports a tool's code for `toolbus tool add` and `tool init`, and writes what it finds to stdout.

`src/tool_source/import.rs` has the form of the report.
"""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from typing import Any

from toolbus._tool import Declaration, declarations

from .cold import divert_stdout
from .failures import TOOL_FOLDER, HostError, summarize
from .function import PydanticMissing, ToolFunction, import_functions
from .import_watcher import ImportWatcher
from .loading import file_of, import_project_files
from .results import encode, to_json_value
from .signature import is_typed_dict, is_variadic

PLACEHOLDERS = {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "null": None}


class Report:
    def __init__(self) -> None:
        self.tools: list[dict[str, Any]] = []
        self.problems: list[dict[str, Any]] = []
        self.needs_pydantic = False
        self.cold_because: str | None = None

    def add_problem(self, file: str, line: int | None, message: str) -> None:
        self.problems.append({"file": os.path.relpath(file), "line": line, "message": message})


def main(files: list[str], handler: str | None, properties: list[str] | None) -> None:
    """Describes `handler` if it is given, and otherwise the tools that a project's `files` declare."""
    descriptor = divert_stdout()
    report = Report()
    try:
        if handler:
            describe_handler(handler, properties, report)
        else:
            describe_project(files, report)
    except BaseException as error:  # noqa: BLE001
        missing = getattr(error, "name", None) if isinstance(error, ModuleNotFoundError) else None
        report.needs_pydantic = isinstance(error, PydanticMissing) or missing == "pydantic"
        file, line = locate(error) or (files[0], None)
        report.add_problem(file, line, explain_import_error(error))
    with open(descriptor, "wb") as stdout:
        stdout.write(encode(vars(report)))
    # The import may have started threads, for which Python would wait.
    os._exit(0)


def describe_project(files: list[str], report: Report) -> None:
    from .schemas import describe_function

    watcher = ImportWatcher()
    watcher.watch(lambda: import_project_files(files))
    watcher.capture()
    report.cold_because = watcher.obstacle
    reachable = find_declared_functions()
    for declaration in declarations:
        if not declaration.file.startswith(TOOL_FOLDER):
            continue
        file, line = place_of(declaration, reachable[declaration][1] if declaration in reachable else None)
        try:
            if declaration not in reachable:
                raise HostError(
                    "this tool cannot be reached by its name, since a later definition has the same name, or since it "
                    "is inside a class or a function: give it a name of its own at the top level of the file"
                )
            handler, function = reachable[declaration]
            fields = to_json_value({**describe_function(ToolFunction(function, None)), **declaration.fields})
            report.tools.append({"handler": handler, "file": os.path.relpath(file), "line": line, "fields": fields})
        except Exception as error:  # noqa: BLE001
            report.add_problem(file, line, summarize(error))


def find_declared_functions() -> dict[Declaration, tuple[str, Any]]:
    """Returns the handler and the function of each declaration, in the file that declares it if it is there."""
    found: dict[Declaration, tuple[str, Any]] = {}
    for module in list(sys.modules.values()):
        file = file_of(module) or ""
        for name, value in list(vars(module).items()) if file.startswith(TOOL_FOLDER) else ():
            declaration = inspect.getattr_static(value, "__toolbus__", None)
            if isinstance(declaration, Declaration):
                is_original = file == place_of(declaration, value)[0] and name == getattr(value, "__name__", name)
                if declaration not in found or is_original:
                    found[declaration] = (f"{os.path.relpath(file)}:{name}", value)
    return found


def place_of(declaration: Declaration, function: Any) -> tuple[str, int]:
    """Prefers the function's own line, since `tool` may have been called by a decorator of the author's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and code.co_filename.startswith(TOOL_FOLDER):
        return code.co_filename, code.co_firstlineno
    return declaration.file, declaration.line


def describe_handler(handler: str, properties: list[str] | None, report: Report) -> None:
    """With the `properties` of a manifest, this only names the function's parameters. Without, it describes them."""
    imported = import_functions([handler], [])[handler]
    function = ToolFunction(imported, properties)
    if properties is not None:
        names = [each.name for each in function.parameters if not is_variadic(each) and not function.whole_name]
        fields: dict[str, Any] = {"parameters_schema": {"properties": dict.fromkeys(names, True)}}
    else:
        from .schemas import describe_function

        report.needs_pydantic = function.is_converted
        if len(function.parameters) == 1 and not function.is_declared:
            only = function.parameters[0]
            if only.name in ("parameters", "params") or is_typed_dict(only.annotation):
                function.whole_name = only.name
        fields = describe_function(function)
        fields["examples"] = [{"parameters": placeholder(fields["parameters_schema"])}]
    report.tools.append({"handler": handler, "file": handler.partition(":")[0], "line": None, "fields": fields})


def placeholder(schema: dict[str, Any]) -> Any:
    """A value of the right shape, for the author to replace."""
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return placeholder(branches[0])
    if schema.get("type") == "object":
        return {name: placeholder(schema["properties"][name]) for name in schema.get("required", [])}
    if schema.get("type") == "array":
        return [placeholder(each) for each in schema.get("prefixItems") or [schema.get("items") or {}]]
    return PLACEHOLDERS[schema.get("type", "string")]


def locate(error: BaseException) -> tuple[str, int | None] | None:
    if isinstance(error, SyntaxError) and (error.filename or "").startswith(TOOL_FOLDER):
        return str(error.filename), error.lineno
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(TOOL_FOLDER)]
    return (frames[-1].filename, frames[-1].lineno) if frames else None


def explain_import_error(error: BaseException) -> str:
    summary = f"SyntaxError: {error.msg}" if isinstance(error, SyntaxError) else summarize(error)
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, ModuleNotFoundError):
        remedy = (
            "If it is a library, list its package in the project's pyproject.toml or requirements.txt. If it is your "
            "own file, register the folder that holds both, and check that git does not ignore the file"
        )
    elif isinstance(error, KeyError) and last_frame.filename.endswith(("/os.py", "<frozen os>")):
        remedy = (
            "The import sees none of your environment variables, nor yet the tool's own. Give it to the tool as a "
            "credential or with @tool(env=...), and read it inside the function"
        )
    elif isinstance(error, (OSError, SystemExit)):
        remedy = (
            "The file is imported in a sandbox, with no network, no arguments and only the project's files, which are "
            "read-only. Move this into the function, or under `if __name__ == '__main__':`"
        )
    elif "no known parent package" in summary:
        remedy = "For a file in a package, mark the function with @tool, and register its project"
    else:
        return summary
    return f"{summary}. {remedy}"
