"""Where a client connects, and as whom."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from ._errors import INVALID_KEY, build_error

DEFAULT_URL = "http://127.0.0.1:7070"

# A function is asked before each request, so it can renew a token.
Key = str | Callable[[], str]


class Settings:
    """Takes each setting from its argument, or else from the environment, or else from the local `toolbus dev`."""

    def __init__(self, url: str | None, key: Key | None, **caller: str | None) -> None:
        dev = _read_dev_variables()
        self.url = (url or os.environ.get("TOOLBUS_URL") or dev.get("TOOLBUS_URL") or DEFAULT_URL).rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise ValueError("the coordinator's URL must begin with http:// or https://")
        if "@" in urlsplit(self.url).netloc:
            raise ValueError("the coordinator's URL may not have a user or a password: give the key as `key`")
        # The local keys are never sent to another address.
        self.dev_variables = dev if self.url == dev.get("TOOLBUS_URL") else {}
        self._key = key
        self.caller = {name: value for name, value in caller.items() if value is not None}

    def variable(self, name: str) -> str | None:
        return os.environ.get(name) or self.dev_variables.get(name)

    def has_key(self) -> bool:
        return self._key is not None or self.variable("TOOLBUS_KEY") is not None

    def key(self) -> str:
        given = self.variable("TOOLBUS_KEY") if self._key is None else self._key
        key = (given() if callable(given) else given or "").strip()
        if not key:
            raise build_error(
                INVALID_KEY,
                f"there is no key for {self.url}: set TOOLBUS_KEY, or start `toolbus dev` and wait for `ready`. "
                "If it was given --dir, set TOOLBUS_DIR to that folder",
            )
        if not (key.isascii() and key.isprintable()):
            raise build_error(INVALID_KEY, "the key has a character that no key or token has")
        return key


def _read_dev_variables() -> dict[str, str]:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    folder = Path(os.environ.get("TOOLBUS_DIR") or Path(data, "toolbus", "dev"))
    try:
        text = (folder / "env").read_text("utf-8")
    except OSError:
        return {}
    return dict(assignment.partition("=")[::2] for assignment in shlex.split(text))
