"""One call in a resident process, with what a forked call has to itself: a log, an output folder and a context."""

from __future__ import annotations

import contextlib
import io
import os
import queue
import resource
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from toolbus_call import encode, show_error
from toolbus_context import Context, ToolbusError

LOG_TAIL_BYTES = 8192
# The first writes to a log are sent at once, so that a crash loses none. Later ones are sent at this interval.
PROMPT_LOG_WRITES = 200
LOG_INTERVAL_SECONDS = 0.1
PROCESS_OUT = os.environ["TOOLBUS_OUT"]
SCRATCH = os.environ["TMPDIR"]
UNOWNED_FILES = (
    "files were written to the process's own folder while several calls ran, so nobody knows whose they are. "
    'Read os.environ["TOOLBUS_OUT"] inside the function, and pass it on to any thread or program that writes there'
)

Send = Callable[..., None]
running: dict[int, Call] = {}
own_call: ContextVar[Call | None] = ContextVar("toolbus_call", default=None)


class Call:
    """`is_alone` says that the process never runs another call beside this one."""

    def __init__(self, number: int, context: bytes, send: Send, is_alone: bool) -> None:
        self.number = number
        self.context = context
        self.send = send
        self.is_alone = is_alone
        self.answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.result = b""
        # Guards what follows, and orders the call's frames, of which `end` must be the last.
        self.lock = threading.RLock()
        self.is_over = False
        self.has_overlapped = False
        self.has_unowned_files = False
        self.unsent_log = b""
        self.log_writes = 0
        self.log_sent_at = 0.0
        self.folder: str | None = None

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Surrounds the function. However that ends, the worker is told what a process's exit would tell it."""
        began = time.process_time()
        running[self.number] = self
        if len(running) > 1:
            for call in running.values():
                call.has_overlapped = True
        own_call.set(self)
        exit_code = 0
        try:
            yield
        except SystemExit as stop:
            exit_code = stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
            if not isinstance(stop.code, (int, type(None))):
                print(stop.code, file=sys.stderr)
        except BaseException as error:  # noqa: BLE001
            exit_code = 1
            show_error(type(error), error, error.__traceback__)
        self.end(exit_code, time.process_time() - began)

    def end(self, exit_code: int, cpu_seconds: float) -> None:
        with self.lock:
            try:
                self.collect_files(is_wanted=exit_code == 0)
            except OSError as error:
                exit_code = exit_code or 1
                self.log(f"$TOOLBUS_OUT: {error}".encode(errors="backslashreplace"))
            self.is_over = True
            del running[self.number]
            peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            summary = b"[%d,%d,%d]" % (exit_code, cpu_seconds * 1e6, peak_kib * 1024)
            self.send(b"end", self.number, summary, self.result, self.unsent_log)

    def collect_files(self, is_wanted: bool) -> None:
        """Sends the call's files and removes them."""
        if os.listdir(PROCESS_OUT):
            if self.has_overlapped:
                for call in running.values():
                    call.has_unowned_files = True
            elif is_wanted:
                self.send_files(PROCESS_OUT)
            for entry in os.scandir(PROCESS_OUT):
                remove = shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink
                remove(entry.path)
        if self.folder:
            if is_wanted:
                self.send_files(os.path.join(self.folder, "out"))
            shutil.rmtree(self.folder)
        if self.has_unowned_files:
            raise OSError(UNOWNED_FILES)

    def send_files(self, top: str) -> None:
        for folder, _, names in os.walk(top):
            for path in (os.path.join(folder, name) for name in names):
                if os.path.isfile(path) and not os.path.islink(path):
                    with open(path, "rb") as file:
                        self.send(b"file", self.number, os.fsencode(os.path.relpath(path, top)), file.read())

    def path(self, name: str) -> str:
        """Gives `out` or `context.json` in a folder that is made when the call first asks for either."""
        with self.lock:
            if self.folder is None:
                self.folder = os.path.join(SCRATCH, f".toolbus-call-{self.number}")
                os.makedirs(os.path.join(self.folder, "out"))
                with open(os.path.join(self.folder, "context.json"), "wb") as file:
                    file.write(self.context)
        return os.path.join(self.folder, name)

    def log(self, text: bytes) -> None:
        with self.lock:
            self.unsent_log = (self.unsent_log + text)[-LOG_TAIL_BYTES:]
            self.log_writes += 1
            now = time.monotonic()
            is_due = self.log_writes <= PROMPT_LOG_WRITES or now - self.log_sent_at >= LOG_INTERVAL_SECONDS
            if is_due and not self.is_over:
                self.send(b"log", self.number, self.unsent_log)
                self.unsent_log = b""
                self.log_sent_at = now

    def make_context(self) -> Context:
        return Context(self.context, self.ask)

    def ask(self, line: object) -> bytes:
        with self.lock:
            if self.is_over:
                raise ToolbusError("E3405", "the call that this context belongs to has ended")
            self.send(b"ask", self.number, encode(line))
            return self.answers.get()


def current_call() -> Call | None:
    """A new thread inherits no call, so it is taken to work for the running one only where there is never another."""
    call = own_call.get()
    if call is None:
        call = next((each for each in list(running.values()) if each.is_alone), None)
    return None if call is None or call.is_over else call


class LogWriter(io.RawIOBase):
    """Sends what is printed to the log of the call that prints it."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        call = current_call()
        if call is None:
            return os.write(2, data)
        call.log(bytes(data))
        return len(data)


class CallEnvironment(os._Environ):  # type: ignore[type-arg]
    """Gives each call its own $TOOLBUS_OUT and $TOOLBUS_CONTEXT."""

    def __getitem__(self, name: str) -> Any:
        call = current_call() if name in ("TOOLBUS_OUT", "TOOLBUS_CONTEXT") else None
        if call is None:
            return super().__getitem__(name)
        return call.path("out" if name == "TOOLBUS_OUT" else "context.json")


def keep_calls_apart() -> None:
    """Call this before the tool is imported, since a logger keeps the stream that it finds."""
    os.environ.__class__ = CallEnvironment
    stream = io.TextIOWrapper(LogWriter(), "utf-8", "backslashreplace", write_through=True)  # type: ignore[type-var]
    sys.stdout = sys.stderr = stream
