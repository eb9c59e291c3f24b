"""What a function gets as its `context` argument."""

from __future__ import annotations

import json
from _thread import allocate_lock
from collections.abc import Callable
from typing import Any


class ToolbusError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code


class Context:
    """Has each field of the call's context as an attribute. `ask` sends the worker a line, and returns its answer."""

    Error = ToolbusError

    def __init__(self, fields: bytes, ask: Callable[[object], bytes]) -> None:
        self.__dict__.update(json.loads(fields))
        self._exchange = ask
        self._lock = allocate_lock()

    def save(self, state: object, name: str | None = None, expires_in_seconds: float | None = None) -> None:
        """Returns once the checkpoint is durable."""
        self._ask(checkpoint=state, name=name, expires_in_seconds=expires_in_seconds)

    def progress(self, percent: float, message: str | None = None) -> None:
        self._ask(progress=percent, message=message)

    def source(self, title: str | None = None, url: str | None = None) -> None:
        self._ask(source={"title": title, "url": url})

    def read(self, *refs: str, query: str | None = None) -> Any:
        """Gives a list of documents, each with its `ref`, `text` and `sha256`."""
        return self._ask(document={"refs": refs, "query": query})["documents"]

    def _ask(self, **line: object) -> Any:
        with self._lock:
            answer = json.loads(self._exchange(line))
        if not answer["ok"]:
            raise ToolbusError(answer["code"], answer["error"])
        return answer
