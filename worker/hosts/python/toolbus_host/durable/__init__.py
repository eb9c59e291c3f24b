"""Makes a durable tool compute the same values in each replay, whether its start is warm or cold.

`install` comes before the tool's import, since that may bind a name such as `time.time`. A warm parent has no call
then, so an import that needs the call's clock or seed is an obstacle to warm starts.
"""

from __future__ import annotations

from typing import Any

from . import clock, entropy


def install() -> None:
    clock.install()
    entropy.install()


def start_run(replay: dict[str, Any]) -> None:
    """`replay` is that field of the call's context."""
    clock.CLOCK.start(float(replay["now"]))
    entropy.ENTROPY.start(replay["seed"])


def finish_import() -> None:
    entropy.ENTROPY.finish_import()


def exchange(message: dict[str, Any]) -> Any:
    """Sends the worker a request, and returns its answer."""
    return clock.CLOCK.exchange(message)


def find_obstacle() -> str | None:
    """Says why each call must import the tool for itself, if it must."""
    return clock.CLOCK.obstacle or entropy.ENTROPY.obstacle
