"""Helps to call a tool's function from a test, with no worker."""

from __future__ import annotations

import asyncio
import copy
import hashlib
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from typing import Any

from ._context import Context
from ._errors import TOOL_NOT_FOUND, ToolError
from ._files import File

__all__ = ["FakeContext"]


class FakeContext(Context):
    """A context that records what a tool reports. A keyword sets a field, as in `FakeContext(user_id="u1")`.

    `library` holds the text of each document that the tool can read, by its ref. `tools` holds a function for each tool
    that it can call, which gets the parameters by name. `memory` holds what its memory starts with.
    """

    def __init__(
        self,
        *,
        library: Mapping[str, str] | None = None,
        tools: Mapping[str, Callable[..., Any]] | None = None,
        memory: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        defaults: dict[str, Any] = {
            **dict.fromkeys(Context.__annotations__),
            "invocation_id": "test",
            "tool_id": "test",
            "tenant_id": "test",
            "attempt": 1,
            "deadline": (datetime.now(timezone.utc) + timedelta(seconds=30)).isoformat(),
            "documents": [],
        }
        if unknown := fields.keys() - defaults.keys():
            raise TypeError(f"a context has no field {min(unknown)!r}")
        super().__init__({**defaults, **fields}, self._answer)
        self._library = library or {}
        self.progress_reports: list[tuple[float, str | None]] = []
        self.sources: list[dict[str, str | None]] = []
        self.checkpoints: list[Any] = []
        self._tools = tools or {}
        self.calls: list[tuple[str, Any]] = []
        self.remembered: dict[str, Any] = copy.deepcopy(dict(memory or {}))

    def _answer(self, message: dict[str, Any]) -> dict[str, Any]:
        if "call" in message:
            return self._call_tool(message["call"])
        if "calls" in message:
            return {"ok": True, "answers": [self._call_tool(call) for call in message["calls"]]}
        if "memory" in message:
            return self._use_memory(message["memory"])
        if "document" in message:
            return self._find_documents(**message["document"])
        if "checkpoint" in message:
            self.checkpoints.append(copy.deepcopy(message["checkpoint"]))
        elif "source" in message:
            self.sources.append(message["source"])
        elif 0 <= message["progress"] <= 100:
            self.progress_reports.append((message["progress"], message["message"]))
        else:
            return {"ok": False, "code": "E3405", "error": "expected a `progress` from 0 to 100"}
        return {"ok": True}

    def _call_tool(self, call: dict[str, Any]) -> dict[str, Any]:
        """Any exception but a `ToolError` reaches the test, so that a fake's failed assertion is not swallowed."""
        tool_id = call["tool_id"]
        _refuse_files(call["parameters"])
        self.calls.append((tool_id, copy.deepcopy(call["parameters"])))
        if tool_id not in self._tools:
            return {"ok": False, "code": TOOL_NOT_FOUND, "error": f"the fake context has no tool {tool_id!r}"}
        answer: dict[str, Any] = {"invocation_id": f"test-{len(self.calls)}"}
        try:
            result = self._tools[tool_id](**copy.deepcopy(call["parameters"]))
            if inspect.iscoroutine(result):
                # This thread may already be running a loop.
                with ThreadPoolExecutor(1) as pool:
                    result = pool.submit(asyncio.run, result).result()
        except ToolError as error:
            answer.update(ok=False, code=error.code, error=str(error), retryable=error.retryable, details=error.details)
        else:
            answer.update(ok=True, result=result)
        return answer

    def _use_memory(self, request: dict[str, Any]) -> dict[str, Any]:
        if "set" in request:
            _refuse_files(request["value"])
            self.remembered[request["set"]] = copy.deepcopy(request["value"])
        elif "delete" in request:
            self.remembered.pop(request["delete"], None)
        elif request["get"] in self.remembered:
            return {"ok": True, "value": copy.deepcopy(self.remembered[request["get"]])}
        return {"ok": True}

    def _find_documents(self, refs: tuple[str, ...], query: str | None) -> dict[str, Any]:
        if missing := [ref for ref in refs if ref not in self._library]:
            return {"ok": False, "code": "E3501", "error": f"the library has no document {missing[0]!r}"}
        matches = [ref for ref, text in self._library.items() if query and query.lower() in text.lower()]
        texts = {ref: self._library[ref] for ref in [*refs, *matches]}
        documents = [
            {"ref": ref, "text": text, "sha256": hashlib.sha256(text.encode()).hexdigest()}
            for ref, text in texts.items()
        ]
        return {"ok": True, "documents": documents}


def _refuse_files(value: object) -> None:
    if isinstance(value, (File, bytes, bytearray)):
        raise TypeError("a file or bytes cannot be sent to another tool or to memory")
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            _refuse_files(item)
