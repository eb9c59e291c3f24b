"""Collects what a script and its child programs print, and keeps the beginning and the end of it."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
from _thread import RLock
from collections.abc import Iterator
from typing import Any

MAX_OUTPUT_BYTES = 20_000
READ_BYTES = 1 << 16
# matplotlib runs `fc-list` to build its font cache, and that complains of the sandbox.
FONT_NOISE = re.compile(rb"^Fontconfig (?:error|warning).*\n", re.MULTILINE)


class Output:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.lock = RLock()
        self.head = bytearray()
        self.tail = bytearray()
        self.total_bytes = 0
        # Child programs and native code write to this file, which needs no thread to read it as a pipe would.
        path = os.path.join(os.environ["TMPDIR"], ".toolbus-output")
        self.spool = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self.spool_position = 0
        os.unlink(path)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Starts afresh, and gives the code an empty stdin."""
        with self.lock:
            os.ftruncate(self.spool, 0)
            self.spool_position = 0
            self.head.clear()
            self.tail.clear()
            self.total_bytes = 0
        streams = (sys.stdin, sys.stdout, sys.stderr)
        descriptors = {number: os.dup(number) for number in (1, 2)}
        for number in descriptors:
            os.dup2(self.spool, number)
        sys.stdin = io.StringIO()
        sys.stdout = self.open_stream()
        sys.stderr = self.open_stream()
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            sys.stdin, sys.stdout, sys.stderr = streams
            for number, saved in descriptors.items():
                os.dup2(saved, number)
                os.close(saved)

    def open_stream(self) -> Any:
        writer: Any = OutputWriter(self)
        return io.TextIOWrapper(writer, "utf-8", "backslashreplace", write_through=True)

    def write(self, data: bytes) -> None:
        if os.getpid() != self.process:
            os.write(self.spool, data)
            return
        with self.lock:
            self.read_spool()
            self.keep(data)

    def note(self, text: str) -> None:
        """Adds a line from toolbus, wherever the code has pointed `sys.stdout`."""
        line_break = "\n" if self.tail and not self.tail.endswith(b"\n") else ""
        self.write(f"{line_break}[toolbus] {text}\n".encode(errors="backslashreplace"))

    def read_spool(self) -> None:
        end = os.lseek(self.spool, 0, os.SEEK_END)
        while self.spool_position < end and (data := os.pread(self.spool, READ_BYTES, self.spool_position)):
            self.spool_position += len(data)
            self.keep(FONT_NOISE.sub(b"", data))

    def keep(self, data: bytes) -> None:
        self.total_bytes += len(data)
        self.head += data[: MAX_OUTPUT_BYTES - len(self.head)]
        self.tail += data[-MAX_OUTPUT_BYTES:]
        del self.tail[:-MAX_OUTPUT_BYTES]

    def text(self, max_bytes: int = MAX_OUTPUT_BYTES) -> str:
        with self.lock:
            self.read_spool()
            if self.total_bytes <= max_bytes:
                return self.head.decode(errors="replace")
            return join_ends(bytes(self.head), bytes(self.tail), self.total_bytes, max_bytes)


class OutputWriter(io.RawIOBase):
    def __init__(self, output: Output) -> None:
        self.output = output

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1

    def write(self, data: Any) -> int:
        content = bytes(data)
        self.output.write(content)
        return len(content)


def shorten(text: str, max_bytes: int) -> str:
    content = text.encode(errors="backslashreplace")
    return content.decode() if len(content) <= max_bytes else join_ends(content, content, len(content), max_bytes)


def join_ends(head: bytes, tail: bytes, total_bytes: int, max_bytes: int) -> str:
    half = max_bytes // 2
    beginning = head[:half].decode(errors="ignore")
    end = tail[-half:].decode(errors="ignore")
    return f"{beginning}\n[toolbus] {total_bytes - 2 * half} bytes were cut here.\n{end}"
