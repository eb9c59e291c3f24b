"""The asyncio client. Its methods are those of `Client`, where they are described."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from . import _operations as operations
from ._events import CallEvents, EventStream
from ._models import Artifact, Event, Response, bare_result
from ._operations import DEFAULT_TIMEOUT, ArtifactLike, CallOptions, FileSource
from ._transport import BaseClient, Transport

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncClient(BaseClient):
    """Calls tools over HTTP, under asyncio. Tasks can share one."""

    async def call(
        self,
        tool_id: str,
        parameters: object = None,
        *,
        id: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[CallOptions],
    ) -> Any:
        request = operations.build_request(tool_id, parameters, id, options, self._caller)
        return bare_result(await self._transport.run_async(operations.call(request, timeout)))

    async def start(
        self, tool_id: str, parameters: object = None, *, id: str | None = None, **options: Unpack[CallOptions]
    ) -> AsyncCall:
        request = operations.build_request(tool_id, parameters, id, options, self._caller)
        response = await self._transport.run_async(operations.submit(request, wait=0))
        return self.get(response.invocation_id)

    def get(self, id: str) -> AsyncCall:
        return AsyncCall(self._transport, id)

    async def tools(self) -> list[dict[str, Any]]:
        return await self._transport.run_async(operations.list_all("/v1/tools", {}))

    async def search(self, query: str, **filters: Any) -> list[dict[str, Any]]:
        return await self._transport.run_async(operations.search(query, filters, self._caller))

    async def upload(self, source: FileSource, *, name: str | None = None, media_type: str | None = None) -> Artifact:
        return await self._transport.run_async(operations.upload(source, name, media_type))

    async def download(self, artifact: ArtifactLike, path: str | os.PathLike[str] | None = None) -> bytes:
        return await self._transport.run_async(operations.download(artifact, path))

    async def approvals(self) -> list[dict[str, Any]]:
        return await self._transport.run_async(operations.list_all("/v1/approvals", {}))

    async def approve(self, id: str, reason: str | None = None) -> Response:
        return await self._transport.run_async(operations.decide(id, "approve", reason))

    async def reject(self, id: str, reason: str | None = None) -> Response:
        return await self._transport.run_async(operations.decide(id, "reject", reason))

    async def mint_token(self, **claims: Any) -> dict[str, Any]:
        return await self._transport.run_async(operations.mint_token(claims))

    async def revoke_token(self, id: str) -> None:
        await self._transport.run_async(operations.revoke_token(id))

    def events(self, after: str | None = None) -> AsyncIterator[dict[str, Any]]:
        return aiter(EventStream(self._transport, after))

    async def close(self) -> None:
        await self._transport.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncCall:
    """A call that has been started. It goes on whatever becomes of this object or this process."""

    def __init__(self, transport: Transport, id: str) -> None:
        self._transport = transport
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncCall({self.id!r})"

    async def result(self, timeout: float = DEFAULT_TIMEOUT) -> Any:
        return bare_result(await self.response(timeout))

    async def response(self, timeout: float = DEFAULT_TIMEOUT) -> Response:
        return await self._transport.run_async(operations.wait_for_response(self.id, timeout))

    async def status(self) -> str:
        return await self._transport.run_async(operations.status(self.id))

    async def cancel(self) -> Response:
        return await self._transport.run_async(operations.cancel(self.id, self._transport.settings.caller))

    async def events(self, timeout: float = DEFAULT_TIMEOUT) -> AsyncIterator[Event]:
        events = CallEvents(self.id, timeout)
        while not events.is_finished:
            for event in await self._transport.run_async(events.next_events()):
                yield event
