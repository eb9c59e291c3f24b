"""Gives a forked call the random state that an import of its own would have left, or says why it cannot have that."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import FrameType, ModuleType
from typing import Any, TypeVar

from .failures import TOOL_FOLDER

T = TypeVar("T")

ENTROPY_FUNCTIONS = {"urandom", "getrandom", "generate_time_safe"}
DRAW_METHODS = {"random", "getrandbits"}
TIME_FUNCTIONS = {"time", "time_ns", "localtime", "gmtime", "strftime", "ctime", "asctime"}
CALENDAR_METHODS = {"now", "today", "utcnow"}
COMPILED_CLOCKS = {"Timestamp", "to_datetime", "datetime64"}
# numpy gives an unseeded generator 128 random bits, and few seeds that people choose are this large.
LARGE_SEED = 1 << 96


class ImportWatcher:
    """Watches the tool's own modules while they are imported. What a library's import does is not watched."""

    def __init__(self) -> None:
        # Why each call must import the tool for itself.
        self.obstacle: str | None = None
        self.seeded: dict[int, Any] = {}
        self.is_torch_seeded = False
        # Where each number was drawn that may have become the seed of one of numpy's generators.
        self.drawn_seeds: dict[int, str] = {}

    def watch(self, run_import: Callable[[], T]) -> T:
        original = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            outer = sys.getprofile()
            sys.setprofile(self.on_event if loader.path.startswith(TOOL_FOLDER) else None)
            try:
                original(loader, module)
            finally:
                sys.setprofile(outer)

        SourceFileLoader.exec_module = exec_module  # type: ignore[assignment, method-assign]
        try:
            return run_import()
        finally:
            del SourceFileLoader.exec_module

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        name = frame.f_code.co_name
        if event == "c_call":
            self.on_builtin_call(frame, argument)
        elif event == "return":
            if name == "getrandbits" and frame.f_globals.get("__name__") == "random":
                self.drawn_seeds[argument] = place_of(frame)
        elif name == "seed" and frame.f_globals.get("__name__") == "random" and "a" in frame.f_locals:
            generator, seed = frame.f_locals["self"], frame.f_locals["a"]
            self.seeded[id(generator)] = None if seed is None else generator
        elif name == "manual_seed":
            self.is_torch_seeded = True
        elif is_own(frame):
            # No event tells of a call to compiled code, so this goes by the words that the code has.
            words = {*frame.f_code.co_names, *(each for each in frame.f_code.co_consts if type(each) is str)}
            if words & CALENDAR_METHODS and words & COMPILED_CLOCKS:
                self.note(f"reads the clock with pandas or numpy in {os.path.relpath(frame.f_code.co_filename)}")
        elif name in CALENDAR_METHODS and is_own(frame.f_back):
            self.note(f"reads the clock at {place_of(frame)}")

    def on_builtin_call(self, frame: FrameType, function: Any) -> None:
        name = getattr(function, "__name__", "")
        if name in DRAW_METHODS:
            if type(function.__self__).__module__ == "random" and self.seeded.get(id(function.__self__)) is None:
                self.note(f"draws a random value at {place_of(frame)}")
        elif name in ENTROPY_FUNCTIONS and frame.f_code.co_name != "getrandbits":
            self.note(f"draws a random value at {place_of(frame)}")
        elif (name in CALENDAR_METHODS or name in TIME_FUNCTIONS and function.__module__ == "time") and is_own(frame):
            self.note(f"reads the clock at {place_of(frame)}")

    def note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def capture(self) -> None:
        """Call this once the import is over."""
        generators = instances(imported("_random", "Random"))
        self.unseeded = [each for each in generators if self.seeded.get(id(each)) is None]
        # At a fork, `random` gives its own generator a new seed.
        self.states = [(each, each.getstate()) for each in self.seeded.values() if each is not None]
        self.unseeded_numpy = list(filter(self.is_unseeded, instances(imported("numpy.random", "BitGenerator"))))
        seeds = {each._seed_seq.entropy for each in self.unseeded_numpy}
        for seed, place in self.drawn_seeds.items():
            if seed not in seeds:
                self.note(f"draws a random value at {place}")

    def is_unseeded(self, generator: Any) -> bool:
        seed = getattr(getattr(generator, "_seed_seq", None), "entropy", None)
        if not isinstance(seed, int) or seed < LARGE_SEED:
            return False
        if seed not in self.drawn_seeds and generator is not sys.modules["numpy.random"].mtrand._rand._bit_generator:
            self.note("makes a numpy generator that may or may not have been given a seed")
        as_bytes = importlib.import_module("pickle").dumps
        if as_bytes(type(generator)(generator._seed_seq).state) != as_bytes(generator.state):
            self.note("draws a random value from numpy")
        return True

    def restore(self) -> None:
        """Call this in a child, once it is in its own sandbox."""
        for generator in self.unseeded:
            generator.seed()
        for generator, state in self.states:
            generator.setstate(state)
        for generator in self.unseeded_numpy:
            generator.__init__()
        if "torch" in sys.modules and not self.is_torch_seeded:
            sys.modules["torch"].seed()
        if "ssl" in sys.modules:
            sys.modules["ssl"].RAND_add(os.urandom(32), 32)


def is_own(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename.startswith(TOOL_FOLDER)


def place_of(frame: FrameType) -> str:
    """The line of the tool's own code that has led to `frame`."""
    while frame.f_back and not is_own(frame):
        frame = frame.f_back
    return f"{os.path.relpath(frame.f_code.co_filename, TOOL_FOLDER)}:{frame.f_lineno}"


def instances(kind: type | tuple[()]) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def imported(module: str, name: str) -> type | tuple[()]:
    """The empty tuple, which has no instances, stands for a class that nobody has imported."""
    return getattr(sys.modules.get(module), name, ())
