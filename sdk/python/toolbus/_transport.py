"""Sends requests to a coordinator, and sends them again until one answers.

Whatever a client does is written once, as an operation: a generator that yields each request or pause, and is sent
the reply. A transport then runs it either in the calling thread or under asyncio.
"""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import httpx

from . import _json
from ._errors import MALFORMED, TOO_MANY_CALLS, UNAVAILABLE, ToolError, build_error, read_error
from ._settings import Key, Settings

# How long a request is sent again while no coordinator answers. A client that has never reached one is more likely
# to have a wrong address, and says so sooner.
OUTAGE_SECONDS = 60.0
FIRST_CONTACT_SECONDS = 10.0
FIRST_RESEND_DELAY = 0.05
MAX_RESEND_DELAY = 2.0
# How long a coordinator is asked to hold one request. It is below the usual timeouts of proxies.
MAX_WAIT_SECONDS = 20.0
TIMEOUT = httpx.Timeout(MAX_WAIT_SECONDS + 20, connect=5, pool=None)
LIMITS = httpx.Limits(max_connections=256, max_keepalive_connections=64)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, Any] = field(default_factory=dict)
    body: str | bytes | None = None
    headers: dict[str, str] = field(default_factory=dict)
    invocation_id: str | None = None
    """The call that this request may make, or asks about."""


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Reply:
    http: httpx.Response
    was_resent: bool

    def json(self) -> Any:
        """Returns the body, or raises the error of a refusal."""
        self.raise_for_refusal()
        try:
            return _json.loads(self.http.content)
        except ValueError:
            raise _foreign_reply(self.http) from None

    def raise_for_refusal(self) -> None:
        if not self.http.is_success:
            body = _error_body(self.http)
            raise read_error(body) if body else _foreign_reply(self.http)

    def refusal(self) -> dict[str, Any] | None:
        return _error_body(self.http)

    def is_refused_with(self, code: str) -> bool:
        body = self.refusal()
        return body is not None and body["error"]["code"] == code


T = TypeVar("T")
Operation = Generator[Request | Pause, Any, T]


class Transport:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.has_reached_coordinator = False
        # Connections belong to the loop that opened them, and each `asyncio.run` has its own.
        self._async_clients: dict[asyncio.AbstractEventLoop, httpx.AsyncClient] = {}

    @cached_property
    def _options(self) -> dict[str, Any]:
        trust = httpx.create_ssl_context()
        if path := os.environ.get("TOOLBUS_CA_FILE"):
            trust.load_verify_locations(path)
        return {"timeout": TIMEOUT, "limits": LIMITS, "verify": trust}

    @cached_property
    def client(self) -> httpx.Client:
        return httpx.Client(**self._options)

    @property
    def async_client(self) -> httpx.AsyncClient:
        loop = asyncio.get_running_loop()
        if loop not in self._async_clients:
            for closed in [other for other in list(self._async_clients) if other.is_closed()]:
                self._async_clients.pop(closed, None)
            self._async_clients[loop] = httpx.AsyncClient(**self._options)
        return self._async_clients[loop]

    def build(self, request: Request) -> httpx.Request:
        return httpx.Request(
            request.method,
            self.settings.url + request.path,
            params={name: value for name, value in request.query.items() if value is not None},
            content=request.body,
            headers={**request.headers, "Authorization": f"Bearer {self.settings.key()}"},
            extensions={"timeout": TIMEOUT.as_dict()},
        )

    def run(self, operation: Operation[T]) -> T:
        steps = self._with_resends(operation)
        outcome: httpx.Response | httpx.TransportError | None = None
        while True:
            try:
                step = steps.send(outcome)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            try:
                outcome = self.client.send(self.build(step)) if isinstance(step, Request) else None
            except httpx.TransportError as error:
                outcome = error
            if isinstance(step, Pause):
                time.sleep(step.seconds)

    async def run_async(self, operation: Operation[T]) -> T:
        steps = self._with_resends(operation)
        outcome: httpx.Response | httpx.TransportError | None = None
        while True:
            try:
                step = steps.send(outcome)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            try:
                outcome = await self.async_client.send(self.build(step)) if isinstance(step, Request) else None
            except httpx.TransportError as error:
                outcome = error
            if isinstance(step, Pause):
                await asyncio.sleep(step.seconds)

    def close(self) -> None:
        if client := self.__dict__.pop("client", None):
            client.close()

    async def close_async(self) -> None:
        if client := self._async_clients.pop(asyncio.get_running_loop(), None):
            await client.aclose()

    def _with_resends(self, operation: Operation[T]) -> Operation[T]:
        reply: Reply | None = None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            reply = (yield from self._send(step)) if isinstance(step, Request) else (yield step)

    def _send(self, request: Request) -> Operation[Reply]:
        """Every request is safe to repeat: a call has its id, and a file is stored by its hash."""
        outage = Outage(self, request.invocation_id)
        while True:
            outcome = yield request
            # Once a connection has been made, the address is right and the request may have arrived.
            self.has_reached_coordinator |= not isinstance(outcome, (httpx.ConnectError, httpx.ConnectTimeout))
            problem = transient_problem(outcome)
            if problem is None:
                return Reply(outcome, was_resent=outage.has_begun)
            yield Pause(outage.next_delay(problem))


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        key: Key | None = None,
        *,
        agent_did: str | None = None,
        user_id: str | None = None,
        project_id: str | None = None,
        session_id: str | None = None,
    ) -> None:
        """`url` and `key` default to TOOLBUS_URL and TOOLBUS_KEY, and then to those of the local `toolbus dev`.

        `key` is a key, a token, or a function that returns the current one. The others say who is calling.
        """
        settings = Settings(
            url, key, agent_did=agent_did, user_id=user_id, project_id=project_id, session_id=session_id
        )
        self._transport = Transport(settings)
        self._caller = settings.caller


class Outage:
    """Paces the tries of one request, and gives up when they have failed for too long."""

    def __init__(self, transport: Transport, invocation_id: str | None = None) -> None:
        self._transport = transport
        self._invocation_id = invocation_id
        self._began = 0.0
        self._delay = FIRST_RESEND_DELAY
        self.has_begun = False

    def next_delay(self, problem: str) -> float:
        if not self.has_begun:
            self._began = time.monotonic()
            self.has_begun = True
        limit = OUTAGE_SECONDS if self._transport.has_reached_coordinator else FIRST_CONTACT_SECONDS
        if time.monotonic() - self._began > limit:
            raise self._error(problem)
        self._delay = min(2 * self._delay, MAX_RESEND_DELAY)
        return self._delay * random.uniform(0.5, 1)

    def _error(self, problem: str) -> ToolError:
        message = f"no coordinator answers at {httpx.URL(self._transport.settings.url).netloc.decode()} ({problem})"
        if not self._transport.has_reached_coordinator:
            message += ": start `toolbus dev`, or set TOOLBUS_URL"
        elif self._invocation_id:
            message += f". The call may have been made, so make it again only with its id, {self._invocation_id}"
        return build_error(UNAVAILABLE, message, self._invocation_id)


def transient_problem(outcome: httpx.Response | httpx.TransportError) -> str | None:
    """Describes a failure after which the same request should be sent again."""
    if isinstance(outcome, httpx.TransportError):
        return str(outcome) or type(outcome).__name__
    body = _error_body(outcome)
    if body is None:
        is_transient = outcome.is_server_error or outcome.status_code in (408, 429)
        return f"status {outcome.status_code}" if is_transient else None
    if body["error"]["code"] in (UNAVAILABLE, TOO_MANY_CALLS) and not body.get("recorded"):
        return str(read_error(body))
    return None


def _error_body(response: httpx.Response) -> dict[str, Any] | None:
    """Returns the body of a refusal, unless it comes from something other than toolbus, such as a proxy."""
    if response.is_success:
        return None
    try:
        body: dict[str, Any] = _json.loads(response.content)
        return body if body["error"]["code"].startswith("E") else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _foreign_reply(response: httpx.Response) -> ToolError:
    address = response.url.netloc.decode()
    return build_error(MALFORMED, f"{address} answered with status {response.status_code}, but not as toolbus does")
