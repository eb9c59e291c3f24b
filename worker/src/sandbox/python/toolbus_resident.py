"""Imports a tool's function, and then runs each call that the worker sends. `function/frame.rs` has the protocol."""

from __future__ import annotations

import contextvars
import importlib
import inspect
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from toolbus_call import Tool, divert_stdout, encode, show_error
from toolbus_resident_call import Call, keep_calls_apart, running

Handler = Callable[[bytes, int, list[bytes]], None]


class Link:
    """The pipes to the worker, moved to descriptors that neither the tool nor its child programs use."""

    def __init__(self) -> None:
        self.incoming = os.fdopen(os.dup(0), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.outgoing = os.fdopen(divert_stdout(), "wb")
        self.lock = threading.Lock()
        self.pid = os.getpid()

    def send(self, kind: bytes, number: int, *parts: bytes) -> None:
        # A process that the tool has forked would mix its frames with ours.
        if os.getpid() != self.pid:
            return
        header = b" ".join([kind, b"%d" % number, *[b"%d" % len(part) for part in parts]])
        with self.lock:
            self.outgoing.writelines([header + b"\n", *parts])
            self.outgoing.flush()

    def listen(self, handle: Handler) -> None:
        """Runs in a thread of its own, so that an answer reaches a function that blocks while it waits for one."""
        while header := self.incoming.readline():
            kind, number, *lengths = header.split()
            parts = [self.incoming.read(int(length)) for length in lengths]
            if kind == b"answer":
                running[int(number)].answers.put(parts[0])
            else:
                handle(kind, int(number), parts)
        os._exit(0)

    def announce_ready(self, handle: Handler, is_async: bool) -> None:
        threading.Thread(target=self.listen, args=[handle], daemon=True).start()
        self.send(b"ready", int(is_async))


def serve_one_by_one(tool: Tool, link: Link) -> None:
    """Runs each call on the thread that imported the tool, since objects such as sqlite3's insist on that."""
    calls: queue.SimpleQueue[tuple[int, list[bytes]]] = queue.SimpleQueue()
    loop = None

    def run(number: int, parts: list[bytes]) -> None:
        nonlocal loop
        context, parameters = parts
        call = Call(number, context, link.send, is_alone=True)
        with call.run():
            result = tool.start(json.loads(parameters), call.make_context)
            # A decorator can hide that a function is `async`.
            if inspect.iscoroutine(result):
                loop = loop or importlib.import_module("asyncio").new_event_loop()
                result = loop.run_until_complete(result)
            call.result = encode(result)

    link.announce_ready(lambda _, number, parts: calls.put((number, parts)), is_async=False)
    while True:
        contextvars.copy_context().run(run, *calls.get())


def serve_side_by_side(tool: Tool, link: Link) -> None:
    loop = importlib.import_module("asyncio").new_event_loop()
    tasks: dict[int, Any] = {}

    async def run(number: int, parts: list[bytes]) -> None:
        context, parameters = parts
        call = Call(number, context, link.send, is_alone=False)
        with call.run():
            call.result = encode(await tool.start(json.loads(parameters), call.make_context))
        del tasks[number]

    def handle(kind: bytes, number: int, parts: list[bytes]) -> None:
        if kind == b"call":
            tasks[number] = loop.create_task(run(number, parts))
        elif number in tasks:
            # A task that is cancelled before its first step never runs, and so would never report its end.
            loop.call_soon(tasks[number].cancel)

    link.announce_ready(lambda *frame: loop.call_soon_threadsafe(handle, *frame), is_async=True)
    loop.run_forever()


def main(description: str) -> None:
    sys.excepthook = show_error
    link = Link()
    keep_calls_apart()
    tool = Tool(description)
    serve = serve_side_by_side if inspect.iscoroutinefunction(tool.function) else serve_one_by_one
    serve(tool, link)
