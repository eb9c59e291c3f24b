"""Follows what happens to one call, or to all the calls that a key can see."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from . import _json
from ._errors import timeout_error
from ._models import UNFINISHED, Event
from ._operations import Deadline, execution_path
from ._transport import Operation, Outage, Pause, Reply, Request, Transport, transient_problem

POLL_SECONDS = 0.2
APPROVAL_POLL_SECONDS = 2.0


class CallEvents:
    """Reads a call's events from its record, so that none is missed however late the reader starts."""

    def __init__(self, invocation_id: str, timeout: float) -> None:
        self._invocation_id = invocation_id
        self._deadline = Deadline(timeout)
        self._seen: set[tuple[object, ...]] = set()
        self._progress: object = None
        self._pause = 0.0
        self.is_finished = False

    def next_events(self) -> Operation[list[Event]]:
        if self._pause and not self._deadline.next_wait():
            raise timeout_error(self._invocation_id)
        yield Pause(self._pause)
        record = (yield Request("GET", execution_path(self._invocation_id))).json()
        awaits_approval = record["status"] == "pending_approval"
        moments = [(moment["event"], moment.get("attempt")) for moment in record["timeline"]]
        moments += [("approval_required", None)] * awaits_approval
        events = [Event(moment[0]) for moment in moments if moment not in self._seen]
        self._seen.update(moments)
        if record["progress"] and record["progress"] != self._progress:
            self._progress = record["progress"]
            events.append(Event("progress", **record["progress"]))
        self._pause = APPROVAL_POLL_SECONDS if awaits_approval else POLL_SECONDS
        self.is_finished = record["status"] not in UNFINISHED
        return events


class EventStream:
    """Reads `/v1/events`, and resumes it after the last event when its connection ends."""

    def __init__(self, transport: Transport, after: str | None) -> None:
        self._transport = transport
        self._last_id = after
        self._unread = b""
        self._outage = Outage(transport)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            try:
                response = self._transport.client.send(self._request(), stream=True)
                try:
                    if response.is_success:
                        for chunk in response.iter_bytes():
                            yield from self._read(chunk)
                    else:
                        response.read()
                finally:
                    response.close()
                self._transport.run(self._pause_after(response))
            except httpx.TransportError as error:
                self._transport.run(self._pause_after(error))

    async def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        while True:
            try:
                response = await self._transport.async_client.send(self._request(), stream=True)
                try:
                    if response.is_success:
                        async for chunk in response.aiter_bytes():
                            for event in self._read(chunk):
                                yield event
                    else:
                        await response.aread()
                finally:
                    await response.aclose()
                await self._transport.run_async(self._pause_after(response))
            except httpx.TransportError as error:
                await self._transport.run_async(self._pause_after(error))

    def _request(self) -> httpx.Request:
        self._unread = b""
        headers = {"Last-Event-ID": self._last_id} if self._last_id else {}
        return self._transport.build(Request("GET", "/v1/events", headers=headers))

    def _read(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        """Yields the events that this chunk completes. A coordinator writes each field on one line."""
        self._transport.has_reached_coordinator = True
        self._outage = Outage(self._transport)
        *frames, self._unread = (self._unread + chunk).split(b"\n\n")
        for frame in frames:
            fields = dict(line.partition(": ")[::2] for line in frame.decode().split("\n"))
            self._last_id = fields.get("id", self._last_id)
            if fields.get("event") == "gap":
                yield {"type": "gap"}
            elif "data" in fields:
                yield {**_json.loads(fields["data"]), "position": self._last_id}

    def _pause_after(self, outcome: httpx.Response | httpx.TransportError) -> Operation[None]:
        problem = transient_problem(outcome)
        if problem is None and isinstance(outcome, httpx.Response):
            Reply(outcome, was_resent=False).raise_for_refusal()
        yield Pause(self._outage.next_delay(problem or "the stream has ended"))
