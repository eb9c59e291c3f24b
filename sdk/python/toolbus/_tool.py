"""The decorator that marks a function as a tool."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

Function = TypeVar("Function", bound="Callable[..., Any]")


class Declaration:
    """What one use of `@tool` has said, and where."""

    def __init__(self, fields: dict[str, Any], file: str, line: int) -> None:
        self.fields = fields
        self.file = file
        self.line = line


# `toolbus tool add` reads this to find the tools that a later definition has replaced, or that it cannot reach.
declarations: list[Declaration] = []


@overload
def tool(function: Function, /, **fields: Any) -> Function: ...


@overload
def tool(**fields: Any) -> Callable[[Function], Function]: ...


def tool(function: Any = None, /, **fields: Any) -> Any:
    """Marks a function as a tool, and returns the same function.

    The tool's name, description and schemas come from the function. A keyword sets any field of its manifest, such as
    `side_effects="read"`. `name` is short for `tool_id`, and `resident=True` for `run={"resident": True}`.
    """
    caller = sys._getframe(1)
    file, line = caller.f_code.co_filename, caller.f_lineno

    def mark(function: Any) -> Any:
        if not callable(function):
            raise TypeError(f"@tool takes only keywords: write @tool(name={function!r})")
        function.__toolbus__ = Declaration(fields, file, line)
        declarations.append(function.__toolbus__)
        return function

    return mark if function is None else mark(function)
