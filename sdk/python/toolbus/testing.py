"""Helps to call a tool's function from a test, with no worker."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Any

from ._context import Context

__all__ = ["FakeContext"]


class FakeContext(Context):
    """A context that records what a tool reports. A keyword sets a field, as in `FakeContext(user_id="u1")`.

    `library` holds the text of each document that the tool can read, by its ref.
    """

    def __init__(self, *, library: Mapping[str, str] | None = None, **fields: Any) -> None:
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

    def _answer(self, message: dict[str, Any]) -> dict[str, Any]:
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
