"""The object `tools`, through which a script finds and calls tools."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from toolbus import Context
from toolbus._calls import build_call, build_calls, read_answers, send_calls

from .output import Output
from .stubs import write_stub

SEARCH_TOOL = "search_tools"


class Tools:
    """Every public name that is not a method is a tool's, so the attributes start with an underscore."""

    # A session sets this anew for each call.
    _context: Context

    def __init__(self, output: Output) -> None:
        self._output = output

    def __getattr__(self, tool_id: str) -> Callable[..., Any]:
        if tool_id.startswith("_"):
            raise AttributeError(tool_id)

        def call_tool(*positional: Any, **parameters: Any) -> Any:
            if len(positional) > 1 or positional and not isinstance(positional[0], Mapping):
                raise TypeError(f"tools.{tool_id} takes its parameters by name: see tools.describe({tool_id!r})")
            return self.call(tool_id, dict(*positional, **parameters))

        return call_tool

    def __repr__(self) -> str:
        return "<tools: use tools.search(text), tools.describe(tool_id) and tools.NAME(**parameters)>"

    def call(self, tool_id: str, parameters: object = None, *, version: str | None = None) -> Any:
        """Returns a tool's result, or raises `ToolError`."""
        return self._run([build_call(tool_id, parameters, version)], return_exceptions=False)[0]

    def gather(self, calls: Iterable[tuple[str, Any]], return_exceptions: bool = False) -> list[Any]:
        """Runs `(tool_id, parameters)` pairs in parallel, waits for all, and returns their results in order."""
        return self._run(build_calls(calls), return_exceptions)

    def search(self, text: str) -> list[dict[str, Any]]:
        """Returns the tools that match, each with its `tool_id` and `description`."""
        return list(self.call(SEARCH_TOOL, {"query": text})["items"])

    def describe(self, tool_id: str) -> str:
        """Returns a tool's signature and the shape of its result, as Python."""
        tool = self.call(SEARCH_TOOL, {"query": tool_id, "describe": True})["items"][0]
        is_attribute = not tool["tool_id"].startswith("_") and tool["tool_id"] not in vars(Tools)
        return write_stub(tool, is_attribute)

    def _run(self, calls: list[dict[str, Any]], return_exceptions: bool) -> list[Any]:
        answers = send_calls(self._context._send, calls)
        return read_answers(calls, answers, self._output.note, return_exceptions)
