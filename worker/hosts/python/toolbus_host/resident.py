"""Imports a tool's function, and then runs each call that the worker sends. `function/frame.rs` has the protocol."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from .cold import divert_stdout
from .failures import log_traceback
from .function import ToolFunction, import_functions
from .resident_call import Call, Outbox, create_task, keep_calls_apart, running

T = TypeVar("T")


class Host:
    def __init__(self, handler: str, handlers: list[str], properties: list[str] | None) -> None:
        # The pipes move to descriptors that neither the tool nor its child programs use.
        self.inbox = os.fdopen(os.dup(0), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.outbox = Outbox(divert_stdout())
        keep_calls_apart()
        # What the import creates may bind itself to the current loop.
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(create_task)
        asyncio.set_event_loop(self.loop)
        self.tool = ToolFunction(import_functions(handlers, properties)[handler], properties)

    def receive_frame(self, handle: Callable[[bytes, int, list[bytes]], object]) -> None:
        """Gives an answer to its call, and any other frame to `handle`."""
        header = self.inbox.readline()
        if not header:
            os._exit(0)
        kind, number, *lengths = header.split()
        parts = [self.inbox.read(int(length)) for length in lengths]
        if kind != b"answer":
            handle(kind, int(number), parts)
        elif call := running.get(int(number)):
            call.answers.put(parts[0])

    def serve_one_by_one(self) -> None:
        """Runs each call on the thread that imported the tool, since objects such as sqlite3's insist on that."""
        calls: queue.SimpleQueue[tuple[int, list[bytes]]] = queue.SimpleQueue()
        inbox_lock = threading.Lock()

        def take(awaited: queue.SimpleQueue[T]) -> T:
            """Whichever thread waits also reads, which saves a switch between threads in every call."""
            with inbox_lock:
                while awaited.empty():
                    self.receive_frame(lambda _, number, parts: calls.put((number, parts)))
            return awaited.get()

        def run(number: int, parts: list[bytes]) -> None:
            context, parameters = parts
            call = Call(number, context, self.outbox, take, is_alone=True)
            with call:
                result = self.tool.start(parameters, call.make_context)
                # A decorator can hide that a function is `async`.
                if inspect.iscoroutine(result):
                    result = self.loop.run_until_complete(result)
                call.result = self.tool.encode_result(result)

        self.outbox.send(b"ready", 0)
        while True:
            contextvars.copy_context().run(run, *take(calls))

    def serve_side_by_side(self) -> None:
        tasks: dict[int, asyncio.Task[None]] = {}

        async def run(number: int, parts: list[bytes]) -> None:
            context, parameters = parts
            call = Call(number, context, self.outbox, queue.SimpleQueue.get, is_alone=False)
            with call:
                call.result = self.tool.encode_result(await self.tool.start(parameters, call.make_context))
            del tasks[number]

        def handle(kind: bytes, number: int, parts: list[bytes]) -> None:
            if kind == b"call":
                tasks[number] = self.loop.create_task(run(number, parts))
            elif number in tasks:
                # A task that is cancelled before its first step never runs, and so would never report its end.
                self.loop.call_soon(tasks[number].cancel)

        def listen() -> None:
            """Runs in a thread of its own, so that an answer reaches a function that blocks the loop for it."""
            while True:
                self.receive_frame(lambda *frame: self.loop.call_soon_threadsafe(handle, *frame))

        threading.Thread(target=listen, daemon=True).start()
        self.outbox.send(b"ready", 1)
        while True:
            # These two leave the loop even from a task that a call awaits. That call still gets them.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


def main(handler: str, handlers: list[str], properties: list[str] | None) -> None:
    sys.excepthook = log_traceback
    host = Host(handler, handlers, properties)
    if inspect.iscoroutinefunction(host.tool.function) or inspect.isasyncgenfunction(host.tool.function):
        host.serve_side_by_side()
    else:
        host.serve_one_by_one()
