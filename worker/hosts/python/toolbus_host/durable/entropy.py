"""Derives a durable run's random values from its seed.

Each use has a stream of its own, and so has each module's import. What a library draws while it is imported therefore
shifts no other value, whether a warm parent has imported it, or the call, with a cache or without.
"""

from __future__ import annotations

import functools
import hashlib
import os
import random
import sys
from typing import Any

from ..import_hooks import after_import
from .callers import innermost_import, place_of

SEED_BYTES = 32
TEMPORARY_NAME_BYTES = 4
MULTICAST_BIT = 1 << 40
# What these draw while they are imported may be a constant: numpy is seeded again for each call, and the key of
# multiprocessing guards only sockets inside the sandbox. Any other import that draws needs the call's seed.
WARM_PACKAGES = {"numpy", "multiprocessing"}
# The generator behind the functions of `random`.
SHARED_GENERATOR: random.Random = vars(random)["_inst"]
seed_explicitly = random.Random.seed


class Entropy:
    def __init__(self) -> None:
        # A warm parent has no seed.
        self.seed: str | None = None
        self.draws: dict[str, int] = {}
        # The generators that an import has left without a seed of its own choice, each with its label.
        self.unseeded: dict[random.Random, str] = {SHARED_GENERATOR: "random"}
        self.state_before_fork: Any = None
        # Why each call must import the tool for itself.
        self.obstacle: str | None = None

    def start(self, seed: str) -> None:
        self.seed = seed
        self.seed_generators("import")
        if "numpy.random" in sys.modules:
            self.seed_numpy(sys.modules["numpy.random"])

    def finish_import(self) -> None:
        """Undoes what libraries have drawn in a cold start, which a warm one never sees."""
        self.draws.clear()
        self.seed_generators("call")

    def seed_generators(self, stage: str) -> None:
        for generator, label in self.unseeded.items():
            set_seed(generator, derive(self.seed, f"{stage} {label}", SEED_BYTES))

    def seed_numpy(self, numpy_random: Any) -> None:
        # `numpy.random.seed` removes the seed sequence, and a seed that the tool has chosen must stay.
        has_chosen_seed = getattr(numpy_random.mtrand._rand._bit_generator, "_seed_seq", None) is None
        if self.seed is not None and not has_chosen_seed:
            numpy_random.seed(list(derive(self.seed, "numpy", SEED_BYTES)))

    def next_label(self, use: str) -> str:
        module = innermost_import()
        stream = f"{use} in {module.f_globals.get('__name__')}" if module else use
        self.draws[stream] = self.draws.get(stream, 0) + 1
        return f"{stream} {self.draws[stream]}"

    def draw(self, use: str, size: int) -> bytes:
        if size < 0:
            raise ValueError("negative argument not allowed")
        module = innermost_import()
        if module and module.f_globals.get("__name__", "").partition(".")[0] in WARM_PACKAGES:
            # A warm parent has no seed to give these imports, so a cold start must not give them one either.
            return derive(None, self.next_label(use), size)
        if module and self.seed is None:
            self.obstacle = self.obstacle or f"draws a random value at {place_of(module)}"
        return derive(self.seed, self.next_label(use), size)

    def seed_generator(self, generator: random.Random) -> None:
        label = self.next_label("generator")
        if innermost_import():
            self.unseeded[generator] = label
        set_seed(generator, derive(self.seed, label, SEED_BYTES))

    def before_fork(self) -> None:
        if self.seed is None:
            self.state_before_fork = SHARED_GENERATOR.getstate()
        else:
            self.next_label("fork")

    def after_fork_in_child(self) -> None:
        """`random` has just given its generator a truly random seed."""
        if self.seed is None:
            SHARED_GENERATOR.setstate(self.state_before_fork)
        else:
            self.seed = derive(self.seed, self.next_label("fork"), SEED_BYTES).hex()
            set_seed(SHARED_GENERATOR, derive(self.seed, "random", SEED_BYTES))


ENTROPY = Entropy()


def derive(seed: str | None, label: str, size: int) -> bytes:
    return hashlib.shake_256(f"{seed} {label}".encode()).digest(size)


def set_seed(generator: Any, seed: bytes) -> None:
    """Goes around `Random.seed`, which the import's watcher would take for a seed that the tool has chosen."""
    super(random.Random, generator).seed(int.from_bytes(seed, "big"))
    generator.gauss_next = None


def install() -> None:
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            ENTROPY.seed_generator(self)
        else:
            ENTROPY.unseeded.pop(self, None)
            seed_explicitly(self, a, version)

    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = SHARED_GENERATOR.seed
    # `secrets`, `uuid4` and numpy's new generators all get their bytes from these two.
    os.urandom = functools.partial(ENTROPY.draw, "urandom")
    vars(random)["_urandom"] = os.urandom
    if hasattr(os, "getrandom"):
        vars(os)["getrandom"] = lambda size, flags=0: os.urandom(size)
    os.register_at_fork(before=ENTROPY.before_fork, after_in_child=ENTROPY.after_fork_in_child)
    after_import("numpy.random", ENTROPY.seed_numpy)
    after_import("tempfile", replace_temporary_names)
    after_import("uuid", replace_uuid1)


def replace_temporary_names(tempfile: Any) -> None:
    # Otherwise the first use would draw a name to try the folder with, and a warm parent may have made that use.
    tempfile.tempdir = os.environ["TMPDIR"]
    tempfile._RandomNameSequence.__next__ = lambda _: ENTROPY.draw("tempfile", TEMPORARY_NAME_BYTES).hex()


def replace_uuid1(uuid: Any) -> None:
    real_uuid1 = uuid.uuid1

    @functools.wraps(real_uuid1)
    def uuid1(node: int | None = None, clock_seq: int | None = None) -> Any:
        """With both arguments, `uuid` asks neither the machine for its address nor the system for the time."""
        if node is None:
            node = int.from_bytes(os.urandom(6), "big") | MULTICAST_BIT
        if clock_seq is None:
            clock_seq = int.from_bytes(os.urandom(2), "big")
        return real_uuid1(node, clock_seq)

    uuid.uuid1 = uuid1
