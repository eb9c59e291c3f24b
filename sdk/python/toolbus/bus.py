"""Calls tools over RabbitMQ, for services that publish. It needs the extra `bus`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage
from aio_pika.exceptions import AMQPError, AuthenticationError, ChannelInvalidStateError, ProbableAuthenticationError

from . import _json
from . import _operations as operations
from ._errors import UNAVAILABLE, build_error, timeout_error
from ._models import Response, bare_result
from ._operations import DEFAULT_TIMEOUT, CallOptions
from ._settings import Key
from ._transport import FIRST_CONTACT_SECONDS, OUTAGE_SECONDS, BaseClient

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["Bus"]

REQUEST_KEY = "tool.execute.request"
CANCEL_KEY = "tool.execute.cancel"
BROKER_TIMEOUT = 30.0
HEARTBEAT_SECONDS = 10
RECONNECT_DELAY = 0.5
# A reader of events that falls further behind than this loses the oldest.
MAX_QUEUED_EVENTS = 100_000
EVENT_PREFETCH = 256
BROKER_ERRORS = (AMQPError, ChannelInvalidStateError, OSError, asyncio.TimeoutError)

T = TypeVar("T")


class Bus(BaseClient):
    """Calls tools over RabbitMQ, under asyncio. It connects on first use, and again after any failure.

    `amqp_url` defaults to AMQP_URL, and then to that of the local `toolbus dev`. The coordinator's `url` is needed only
    to fetch a result of over 4 MiB. The other arguments are those of `Client`.
    """

    def __init__(
        self, amqp_url: str | None = None, key: Key | None = None, *, url: str | None = None, **caller: str | None
    ) -> None:
        super().__init__(url, key, **caller)
        settings = self._transport.settings
        found = amqp_url or settings.variable("AMQP_URL")
        if found is None:
            raise ValueError("there is no broker: set AMQP_URL, or start `toolbus dev` and wait for `ready`")
        if found != settings.dev_variables.get("AMQP_URL"):
            # The local key is never sent to another broker.
            settings.dev_variables = {}
        self._amqp_url = found
        self._session: _Session | None = None
        self._connecting = asyncio.Lock()

    async def call(
        self,
        tool_id: str,
        parameters: object = None,
        *,
        id: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[CallOptions],
    ) -> Any:
        """Returns the tool's result, or raises ToolError. After a lost connection it sends the same id again."""
        request = operations.build_request(tool_id, parameters, id, options, self._caller)
        asking = self._with_reconnects(lambda session: session.ask(self._encode(request)), request["invocation_id"])
        task = asyncio.ensure_future(asking)
        try:
            await asyncio.wait([task], timeout=timeout)
            if not task.done():
                raise timeout_error(request["invocation_id"])
        finally:
            task.cancel()
        response = Response.from_body(_json.loads(task.result()))
        return bare_result(await self._transport.run_async(operations.with_whole_result(response)))

    async def publish(
        self, tool_id: str, parameters: object = None, *, id: str | None = None, **options: Unpack[CallOptions]
    ) -> str:
        """Returns the call's id once the broker has the request. Its response goes to the responses exchange."""
        request = operations.build_request(tool_id, parameters, id, options, self._caller)
        invocation_id: str = request["invocation_id"]
        await self._with_reconnects(lambda session: session.publish(REQUEST_KEY, self._encode(request)), invocation_id)
        return invocation_id

    async def cancel(self, id: str) -> None:
        """Returns once the broker has the cancel. The call's own response says how it ended."""
        message = {"invocation_id": id, "agent_context": self._caller}
        await self._with_reconnects(lambda session: session.publish(CANCEL_KEY, self._encode(message)), None)

    async def events(self, tenant_id: str | None = None) -> AsyncIterator[dict[str, Any]]:
        """Subscribes to the events of one tenant or of all, from now on.

        The iterator ends if its connection is lost. A reader that must miss none binds a durable queue of its own.
        """

        async def subscribe(session: _Session) -> AsyncIterator[dict[str, Any]]:
            channel = await session.connection.channel()
            await channel.set_qos(prefetch_count=EVENT_PREFETCH)
            queue = await channel.declare_queue(exclusive=True, arguments={"x-max-length": MAX_QUEUED_EVENTS})
            await queue.bind(self._exchange("events"), f"tenant.{tenant_id}.#" if tenant_id else "tool.#")

            async def read() -> AsyncIterator[dict[str, Any]]:
                async with channel, queue.iterator() as messages:
                    async for message in messages:
                        await message.ack()
                        yield _json.loads(message.body)

            return read()

        return await self._with_reconnects(subscribe, None)

    async def close(self) -> None:
        if self._session:
            await self._session.connection.close()
        await self._transport.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _exchange(self, kind: str) -> str:
        variable = self._transport.settings.variable
        return variable(f"TOOLBUS_{kind.upper()}_EXCHANGE") or f"{variable('TOOLBUS_NAMESPACE') or 'toolbus'}.{kind}"

    def _encode(self, message: dict[str, Any]) -> bytes:
        settings = self._transport.settings
        # A deployment that trusts its broker takes requests without a key.
        key = {"capability_token": settings.key()} if settings.has_key() else {}
        return _json.dumps({**message, "agent_context": {**message["agent_context"], **key}}).encode()

    async def _with_reconnects(self, action: Callable[[_Session], Awaitable[T]], invocation_id: str | None) -> T:
        clock = asyncio.get_running_loop().time
        failing_since = None
        while True:
            began = clock()
            try:
                return await action(await self._connected())
            except BROKER_ERRORS as error:
                # A try that lasted has ended the outage before it.
                if failing_since is None or clock() - began > 2 * BROKER_TIMEOUT:
                    failing_since = clock()
                limit = OUTAGE_SECONDS if self._session else FIRST_CONTACT_SECONDS
                is_refused = isinstance(error, (AuthenticationError, ProbableAuthenticationError))
                if is_refused or clock() - failing_since > limit:
                    host = urlsplit(self._amqp_url).netloc.rpartition("@")[2]
                    message = f"the broker at {host} does not take the request ({error or type(error).__name__})"
                    raise build_error(UNAVAILABLE, message, invocation_id) from None
            await asyncio.sleep(RECONNECT_DELAY)

    async def _connected(self) -> _Session:
        async with self._connecting:
            if self._session is None or self._session.closed.done():
                if self._session:
                    await self._session.connection.close()
                self._session = await _Session.open(self._amqp_url, self._exchange("requests"))
            return self._session


class _Session:
    """One connection, with its own queue for replies."""

    def __init__(self, connection: AbstractConnection, channel: AbstractChannel, exchange: str, inbox: str) -> None:
        self.connection = connection
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._channel = channel
        self._exchange = exchange
        self._inbox = inbox
        self._waiting: dict[str | None, asyncio.Future[bytes]] = {}
        channel.close_callbacks.add(self._on_close)

    @classmethod
    async def open(cls, url: str, exchange: str) -> _Session:
        trust = {"cafile": path} if (path := os.environ.get("TOOLBUS_CA_FILE")) else {}
        options: dict[str, Any] = {"heartbeat": HEARTBEAT_SECONDS, **trust}
        connection = await aio_pika.connect(url, timeout=BROKER_TIMEOUT, **options)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(connection.close)
            channel = await connection.channel(on_return_raises=True)
            inbox = await channel.declare_queue(exclusive=True, timeout=BROKER_TIMEOUT)
            session = cls(connection, channel, exchange, inbox.name)
            await inbox.consume(session._on_reply, no_ack=True, timeout=BROKER_TIMEOUT)
            on_failure.pop_all()
        return session

    async def publish(self, routing_key: str, body: bytes, correlation_id: str | None = None) -> None:
        """Returns once the broker has confirmed the message."""
        message = aio_pika.Message(
            body,
            content_type="application/json",
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
            correlation_id=correlation_id,
            reply_to=correlation_id and self._inbox,
        )
        exchange = await self._channel.get_exchange(self._exchange, ensure=False)
        await exchange.publish(message, routing_key, timeout=BROKER_TIMEOUT)

    async def ask(self, body: bytes) -> bytes:
        correlation_id = uuid.uuid4().hex
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting[correlation_id] = reply
        try:
            await self.publish(REQUEST_KEY, body, correlation_id)
            either: list[asyncio.Future[Any]] = [reply, self.closed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[correlation_id]
        if not reply.done():
            raise ConnectionError("the connection was lost")
        return reply.result()

    async def _on_reply(self, message: AbstractIncomingMessage) -> None:
        # A response may arrive twice, or after its caller has stopped waiting.
        reply = self._waiting.get(message.correlation_id)
        if reply and not reply.done():
            reply.set_result(message.body)

    def _on_close(self, *_: object) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
