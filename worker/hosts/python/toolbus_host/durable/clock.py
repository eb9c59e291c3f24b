"""The virtual clock of a durable run. It stands at the time of the worker's last answer.

Everybody reads the date and time from it. Only the user's code gets its `monotonic`, `perf_counter` and `sleep`,
because libraries use those to wait for threads and processes, which run in real time.
"""

from __future__ import annotations

import ctypes
import datetime
import functools
import gc
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from toolbus import Context

from ..channel import ask_on_channel
from ..import_hooks import after_import
from .callers import innermost_import, is_users, place_of

real_time = time.time
real_sleep = time.sleep
# Code may take a reading of zero to mean that it has made none.
MONOTONIC_ORIGIN_SECONDS = 1000.0


class Clock:
    def __init__(self) -> None:
        # The process that runs the call. A warm parent has none.
        self.process: int | None = None
        self.started_at = 0.0
        self.now = 0.0
        # Why each call must import the tool for itself.
        self.obstacle: str | None = None

    def start(self, now: float) -> None:
        self.process = os.getpid()
        self.started_at = now
        self.now = now

    def exchange(self, message: dict[str, Any]) -> Any:
        """Sends the worker a request, and moves on to the time of its answer."""
        answer = ask_on_channel(message)
        if "now" in answer:
            self.now = max(self.now, float(answer["now"]))
        return answer

    def read(self) -> float:
        if self.process is None:
            self.note_early_use("reads the clock")
            return real_time()
        return self.now

    def read_monotonic(self) -> float:
        return MONOTONIC_ORIGIN_SECONDS + (self.now - self.started_at)

    def sleep(self, seconds: float) -> None:
        if not math.isfinite(seconds) or seconds < 0:
            raise ValueError("sleep length must be finite and non-negative")
        if self.process is None:
            self.note_early_use("sleeps")
        elif self.process != os.getpid():
            # A process that the tool has forked must leave the channel to its parent.
            real_sleep(seconds)
            self.now += seconds
        elif seconds > 0:
            answer = self.exchange({"sleep": float(seconds)})
            if not answer["ok"]:
                raise Context.Error(answer["code"], answer["error"])

    def note_early_use(self, what: str) -> None:
        module = innermost_import()
        if module and is_users(module):
            self.obstacle = self.obstacle or f"{what} at {place_of(module)}"


CLOCK = Clock()


def install() -> None:
    replace(time, "time", lambda: CLOCK.read())
    replace(time, "time_ns", lambda: to_nanoseconds(CLOCK.read()))
    for name in ("gmtime", "localtime", "ctime"):
        replace(time, name, default_to_now(getattr(time, name)))
    real_asctime = time.asctime
    real_strftime = time.strftime
    replace(time, "asctime", lambda moment=None: real_asctime(moment or time.localtime()))
    replace(time, "strftime", lambda pattern, moment=None: real_strftime(pattern, moment or time.localtime()))
    for name in ("monotonic", "perf_counter"):
        replace_for_user(time, name, CLOCK.read_monotonic)
        replace_for_user(time, f"{name}_ns", lambda: to_nanoseconds(CLOCK.read_monotonic()))
    replace_for_user(time, "sleep", CLOCK.sleep)
    replace_calendar_methods()
    after_import("asyncio", replace_async_sleep)


def to_nanoseconds(seconds: float) -> int:
    return round(seconds * 1_000_000) * 1000


def default_to_now(convert: Callable[[float], object]) -> Callable[..., object]:
    return lambda seconds=None: convert(CLOCK.read() if seconds is None else seconds)


class Replacement:
    """Stands in for a module's function. Like a built-in one, it does not become a method when a class holds it."""

    def __init__(self, original: Callable[..., Any], virtual: Callable[..., Any], is_for_everybody: bool) -> None:
        functools.update_wrapper(self, original)
        self.original = original
        self.virtual = virtual
        self.is_for_everybody = is_for_everybody

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        is_virtual = self.is_for_everybody or is_users(sys._getframe().f_back)
        return (self.virtual if is_virtual else self.original)(*arguments, **named)

    def __reduce__(self) -> str:
        """Has `pickle` and `copy` treat this as the function whose name it has."""
        return self.original.__name__


def replace(module: object, name: str, virtual: Callable[..., Any]) -> None:
    setattr(module, name, Replacement(getattr(module, name), virtual, is_for_everybody=True))


def replace_for_user(module: object, name: str, virtual: Callable[..., Any]) -> None:
    setattr(module, name, Replacement(getattr(module, name), virtual, is_for_everybody=False))


def replace_calendar_methods() -> None:
    """Changes the built-in types themselves, since compiled libraries such as pandas break on substitutes."""

    def now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
        return cls.fromtimestamp(CLOCK.read(), tz)

    def utcnow(cls: Any) -> Any:
        return cls.fromtimestamp(CLOCK.read(), datetime.timezone.utc).replace(tzinfo=None)

    def today(cls: Any) -> Any:
        return cls.fromtimestamp(CLOCK.read())

    methods: list[tuple[type, Any]] = [(datetime.datetime, now), (datetime.datetime, utcnow), (datetime.date, today)]
    for kind, method in methods:
        # A built-in type shows only a read-only view of its attributes, and the collector finds what is behind that.
        (attributes,) = gc.get_referents(vars(kind))
        attributes[method.__name__] = classmethod(method)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def replace_async_sleep(asyncio: Any) -> None:
    """The sleep blocks the loop, so that tasks wake in the same order in each replay."""
    real_async_sleep = asyncio.sleep

    async def sleep(delay: float, result: object = None) -> object:
        CLOCK.sleep(max(delay, 0))
        return await real_async_sleep(0, result)

    replace_for_user(asyncio, "sleep", sleep)
