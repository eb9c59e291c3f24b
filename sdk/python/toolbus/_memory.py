"""The values that a tool keeps from call to call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


class Memory:
    """JSON values by key, which belong to one owner and `session_id`. The tool needs `permissions.memory`."""

    def __init__(self, ask: Callable[..., Mapping[str, Any]]) -> None:
        self._ask = ask

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the key's value, or `default` if it has none."""
        return self._ask(memory={"get": key}).get("value", default)

    def set(self, key: str, value: object, expires_in_seconds: float | None = None) -> None:
        request = {"set": key, "value": value}
        if expires_in_seconds is not None:
            request["expires_in_seconds"] = expires_in_seconds
        self._ask(memory=request)

    def delete(self, key: str) -> None:
        self._ask(memory={"delete": key})
