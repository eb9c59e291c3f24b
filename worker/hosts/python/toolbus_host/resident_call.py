"""One call in a resident process, with what a forked call has to itself: a log, an output folder and a context."""

from __future__ import annotations

import asyncio
import io
import json
import os
import queue
import resource
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from toolbus import Context

from .channel import encode_request, parse_answer
from .failures import report_failure

LOG_TAIL_BYTES = 8192
# The first writes to a log are sent at once, so that a crash loses none. Later ones are sent at this interval.
PROMPT_LOG_WRITES = 200
LOG_INTERVAL_SECONDS = 0.1
PROCESS_OUT = os.environ["TOOLBUS_OUT"]
CALL_FOLDERS = os.path.join(os.environ["TMPDIR"], ".toolbus-calls")
UNOWNED_FILES = (
    "files were written to the process's own folder while several calls ran, so nobody knows whose they are. "
    'Read os.environ["TOOLBUS_OUT"] inside the function, and pass it on to any task, thread or program that writes there'
)
STALE_FOLDER = (
    "the folder of a call that has ended was written to, and its files are lost. "
    'Read os.environ["TOOLBUS_OUT"] again in each call'
)

CALL_IS_OVER = b'{"ok":false,"code":"E3405","error":"the call that this context belongs to has ended"}'

running: dict[int, Call] = {}
own_call: ContextVar[Call | None] = ContextVar("toolbus_call", default=None)
is_created_task: ContextVar[bool] = ContextVar("toolbus_created_task", default=False)


class Outbox:
    """The pipe to the worker. Its lock also guards each call's state, so that `end` is a call's last frame."""

    def __init__(self, descriptor: int) -> None:
        self.pipe = os.fdopen(descriptor, "wb")
        self.lock = threading.RLock()
        self.is_sending = False

    def send(self, kind: bytes, number: int, *parts: bytes) -> None:
        header = b" ".join([kind, b"%d" % number, *[b"%d" % len(part) for part in parts]])
        with self.lock:
            self.is_sending = True
            try:
                self.pipe.writelines([header + b"\n", *parts])
                self.pipe.flush()
            finally:
                self.is_sending = False


class Call:
    """The function runs inside `with call:`.

    `take` waits for the next item of a queue. `is_alone` says that the process runs no call beside this one.
    """

    has_any_made_a_folder = False

    def __init__(
        self,
        number: int,
        context: bytes,
        outbox: Outbox,
        take: Callable[[queue.SimpleQueue[bytes]], bytes],
        is_alone: bool,
    ) -> None:
        self.number = number
        self.context = context
        self.outbox = outbox
        self.take = take
        self.is_alone = is_alone
        self.answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.result = b""
        self.is_over = False
        self.has_overlapped = False
        self.file_problem: str | None = None
        self.unsent_log = b""
        self.log_writes = 0
        self.log_sent_at = 0.0
        self.folder_name = f"only-during-call-{number}"
        self.folder: str | None = None

    def __enter__(self) -> None:
        self.cpu_seconds_before = time.process_time()
        if running:
            for call in [self, *running.values()]:
                call.has_overlapped = True
        else:
            # What was written there while no call ran is not this call's.
            try:
                empty_process_folder()
                remove_stale_folders()
            except OSError:
                pass
        running[self.number] = self
        own_call.set(self)
        is_created_task.set(False)

    def __exit__(self, _: object, error: BaseException | None, trace: object) -> bool:
        """However the function has ended, the worker is told what a process's exit would tell it."""
        exit_code = 0
        if error is not None:
            exit_code, self.result = report_failure(error)
        self.end(exit_code)
        return True

    def end(self, exit_code: int) -> None:
        cpu_seconds = time.process_time() - self.cpu_seconds_before
        # The tool may have put a buffer in front of its log.
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError):
                pass
        with self.outbox.lock:
            try:
                self.collect_files(is_wanted=exit_code == 0)
            except OSError as error:
                if exit_code == 0:
                    exit_code, self.result = 1, b""
                self.log(f"$TOOLBUS_OUT: {error}".encode(errors="backslashreplace"))
            self.is_over = True
            del running[self.number]
            self.answers.put(CALL_IS_OVER)
            peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            summary = b"[%d,%d,%d]" % (exit_code, cpu_seconds * 1e6, peak_kib * 1024)
            self.outbox.send(b"end", self.number, summary, self.result, self.unsent_log)

    def collect_files(self, is_wanted: bool) -> None:
        """Sends the call's files and removes them."""
        if os.listdir(PROCESS_OUT):
            if self.has_overlapped:
                fail_running_calls(UNOWNED_FILES)
            elif is_wanted:
                self.send_files(PROCESS_OUT)
            empty_process_folder()
        if remove_stale_folders():
            fail_running_calls(STALE_FOLDER)
        if self.folder:
            if is_wanted:
                self.send_files(os.path.join(self.folder, "out"))
            shutil.rmtree(self.folder)
        if self.file_problem:
            raise OSError(self.file_problem)

    def send_files(self, top: str) -> None:
        for folder, _, names in os.walk(top):
            for path in (os.path.join(folder, name) for name in names):
                if os.path.isfile(path) and not os.path.islink(path):
                    with open(path, "rb") as file:
                        self.outbox.send(b"file", self.number, os.fsencode(os.path.relpath(path, top)), file.read())

    def path(self, name: str) -> str:
        """Gives `out` or `context.json` in a folder that is made when the call first asks for either."""
        with self.outbox.lock:
            if self.folder is None:
                Call.has_any_made_a_folder = True
                self.folder = os.path.join(CALL_FOLDERS, self.folder_name)
                os.makedirs(os.path.join(self.folder, "out"))
                with open(os.path.join(self.folder, "context.json"), "wb") as file:
                    file.write(self.context)
        return os.path.join(self.folder, name)

    def log(self, text: bytes) -> None:
        with self.outbox.lock:
            self.unsent_log = (self.unsent_log + text)[-LOG_TAIL_BYTES:]
            self.log_writes += 1
            now = time.monotonic()
            is_due = self.log_writes <= PROMPT_LOG_WRITES or now - self.log_sent_at >= LOG_INTERVAL_SECONDS
            # A finalizer or a signal handler can print in the middle of a frame.
            if is_due and not self.is_over and not self.outbox.is_sending:
                self.outbox.send(b"log", self.number, self.unsent_log)
                self.unsent_log = b""
                self.log_sent_at = now

    def make_context(self) -> Context:
        return Context(json.loads(self.context), lambda message: parse_answer(self.ask(message)))

    def ask(self, message: dict[str, Any]) -> bytes:
        line = encode_request(message)
        with self.outbox.lock:
            if self.is_over:
                return CALL_IS_OVER
            self.outbox.send(b"ask", self.number, line)
        return self.take(self.answers)


def empty_process_folder() -> None:
    for name in os.listdir(PROCESS_OUT):
        path = os.path.join(PROCESS_OUT, name)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def remove_stale_folders() -> bool:
    """Removes the folders of ended calls, which a tool that kept their path has made again. Says if there were any."""
    if not Call.has_any_made_a_folder or not os.path.isdir(CALL_FOLDERS):
        return False
    stale = set(os.listdir(CALL_FOLDERS)) - {call.folder_name for call in running.values()}
    for name in stale:
        shutil.rmtree(os.path.join(CALL_FOLDERS, name))
    return bool(stale)


def fail_running_calls(problem: str) -> None:
    for call in running.values():
        call.file_problem = problem


def current_call() -> Call | None:
    call = own_call.get() or getattr(threading.current_thread(), "toolbus_call", None)
    if call is None or call.is_over:
        return None
    # A task that one call has created may be working for another, as the reader of a shared queue does.
    return None if call.has_overlapped and is_created_task.get() else call


def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """The loop's task factory. A task copies the context in which it is created, and so keeps this mark."""
    token = is_created_task.set(True)
    try:
        return asyncio.Task(coroutine, loop=loop, **options)
    finally:
        is_created_task.reset(token)


def start_thread(thread: threading.Thread, start: Callable[[threading.Thread], None] = threading.Thread.start) -> None:
    """Gives a thread to the call that starts it, unless it might, in a pool, go on to work for a call beside that."""
    call = current_call()
    vars(thread)["toolbus_call"] = call if call and call.is_alone else None
    start(thread)


def leave_calls_to_parent() -> None:
    """A forked child would mix its frames with its parent's, so it acts as a child program does."""
    for call in running.values():
        call.is_over = True
        call.outbox.lock = threading.RLock()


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
    os.register_at_fork(after_in_child=leave_calls_to_parent)
    threading.Thread.start = start_thread  # type: ignore[assignment, method-assign]
    stream = io.TextIOWrapper(LogWriter(), "utf-8", "backslashreplace", write_through=True)  # type: ignore[type-var]
    sys.stdout = sys.stderr = stream
