"""Files as parameters and results. They travel as artifacts."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path


class File:
    """As a parameter, a read-only file that the caller has uploaded. In a result, a file to store for the caller.

    Give either its `data`, or the `path` of a file, which is read at once and may then be changed or deleted. The
    extension of `name` decides the media type.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        data: bytes | str | None = None,
        name: str | None = None,
    ) -> None:
        if (path is None) == (data is None) or isinstance(path, bytes):
            raise TypeError(f"{type(self).__name__} takes either a path, or the content as data=...")
        self.name = os.path.basename(name or path or "") or "file"
        # A parameter has only a path, and any other file has its data.
        self._path: str | None = None
        self._data = data.encode() if isinstance(data, str) else data
        if path is not None:
            with open(path, "rb") as file:
                self._data = file.read()

    @property
    def path(self) -> Path:
        from pathlib import Path

        return Path(self)

    def read_bytes(self) -> bytes:
        if self._data is not None:
            return self._data
        with open(self, "rb") as file:
            return file.read()

    def read_text(self, encoding: str = "utf-8-sig") -> str:
        """By default this reads UTF-8, with or without a byte-order mark."""
        return self.path.read_text(encoding)

    def __fspath__(self) -> str:
        """Lets `open`, pandas and other libraries take the file as they take a path."""
        if self._path is None:
            import tempfile

            self._copy = tempfile.NamedTemporaryFile(suffix=f"-{self.name}")  # noqa: SIM115
            self._copy.write(self.read_bytes())
            self._copy.flush()
            self._path = self._copy.name
        return self._path

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: object) -> dict[str, Any]:
        def validate(value: object) -> File:
            if isinstance(value, cls):
                return value
            if isinstance(value, (str, os.PathLike)) and os.path.isfile(value):
                parameter = cls(data=b"", name=os.fspath(value))
                parameter._path, parameter._data = os.fspath(value), None
                return parameter
            raise ValueError("expected a file")

        return {"type": "function-plain", "function": {"type": "no-info", "function": validate}}

    @classmethod
    def __get_pydantic_json_schema__(cls, _schema: object, handler: Any) -> dict[str, Any]:
        if handler.mode == "validation":
            return {"type": "string", "format": "toolbus-artifact"}
        return {"type": "object", "description": "A file, as an artifact's reference.", "required": ["$artifact"]}


class Image(File):
    """A picture. `format` is the extension that it gets if it has no name."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        data: bytes | str | None = None,
        name: str | None = None,
        format: str = "png",
    ) -> None:
        super().__init__(path, data=data, name=name or (None if path else f"image.{format}"))
