"""Sends the calls of an `async` tool without blocking its event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from ._calls import send_calls


class CallBatcher:
    """A worker takes one request of a call at a time, so the calls of one turn of the loop go in one request."""

    def __init__(self, send: Callable[[dict[str, Any]], Mapping[str, Any]]) -> None:
        self._send = send
        self._unsent: dict[asyncio.AbstractEventLoop, list[tuple[dict[str, Any], Future[Mapping[str, Any]]]]] = {}

    async def answer(self, call: dict[str, Any]) -> Mapping[str, Any]:
        loop = asyncio.get_running_loop()
        if loop not in self._unsent:
            self._unsent[loop] = []
            loop.call_soon(self._flush, loop)
        future: Future[Mapping[str, Any]] = Future()
        self._unsent[loop].append((call, future))
        return await asyncio.wrap_future(future)

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        batch = [(call, future) for call, future in self._unsent.pop(loop) if future.set_running_or_notify_cancel()]

        def send() -> None:
            try:
                answers = send_calls(self._send, [call for call, _ in batch])
            except Exception as error:  # noqa: BLE001
                for _, future in batch:
                    future.set_exception(error)
            else:
                for (_, future), answer in zip(batch, answers):
                    future.set_result(answer)

        # The loop's own pool is small, and calls that wait for their children would use it up.
        try:
            threading.Thread(target=send, daemon=True).start()
        except RuntimeError as error:
            for _, future in batch:
                future.set_exception(error)
