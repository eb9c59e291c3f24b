"""The synchronous client."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _operations as operations
from ._events import CallEvents, EventStream
from ._models import Artifact, Event, Response, bare_result
from ._operations import DEFAULT_TIMEOUT, ArtifactLike, CallOptions, FileSource
from ._transport import BaseClient, Transport

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Client(BaseClient):
    """Calls tools over HTTP. Threads can share one.

    Every call has an id, so a request is simply sent again after a lost connection, and its tool still runs once.
    """

    def call(
        self,
        tool_id: str,
        parameters: object = None,
        *,
        id: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[CallOptions],
    ) -> Any:
        """Returns the tool's result, or raises ToolError. After `timeout` seconds it raises CallTimeout."""
        request = operations.build_request(tool_id, parameters, id, options, self._caller)
        return bare_result(self._transport.run(operations.call(request, timeout)))

    def start(
        self, tool_id: str, parameters: object = None, *, id: str | None = None, **options: Unpack[CallOptions]
    ) -> Call:
        """Returns once the call is recorded. Starting the same call with the same id again only finds it."""
        request = operations.build_request(tool_id, parameters, id, options, self._caller)
        response = self._transport.run(operations.submit(request, wait=0))
        return self.get(response.invocation_id)

    def get(self, id: str) -> Call:
        """Returns a call that was started earlier, by any process."""
        return Call(self._transport, id)

    def tools(self) -> list[dict[str, Any]]:
        """Lists the tools that the key may call."""
        return self._transport.run(operations.list_all("/v1/tools", {}))

    def search(self, query: str, **filters: Any) -> list[dict[str, Any]]:
        """Finds tools by what they do. The filters are `limit`, `category`, `tags` and `side_effects`."""
        return self._transport.run(operations.search(query, filters, self._caller))

    def upload(self, source: FileSource, *, name: str | None = None, media_type: str | None = None) -> Artifact:
        """Stores a file, given as its path or its bytes."""
        return self._transport.run(operations.upload(source, name, media_type))

    def download(self, artifact: ArtifactLike, path: str | os.PathLike[str] | None = None) -> bytes:
        """Fetches a file by its Artifact, reference, URI or id, and also writes it to `path` if that is given."""
        return self._transport.run(operations.download(artifact, path))

    def approvals(self) -> list[dict[str, Any]]:
        """Lists the calls that wait for approval, oldest first."""
        return self._transport.run(operations.list_all("/v1/approvals", {}))

    def approve(self, id: str, reason: str | None = None) -> Response:
        """Lets a waiting call run. It takes another key than the one that made the call."""
        return self._transport.run(operations.decide(id, "approve", reason))

    def reject(self, id: str, reason: str | None = None) -> Response:
        return self._transport.run(operations.decide(id, "reject", reason))

    def mint_token(self, **claims: Any) -> dict[str, Any]:
        """Returns `{id, token, agent_did, expires_at}`. The claims are the fields of `POST /v1/tokens`."""
        return self._transport.run(operations.mint_token(claims))

    def revoke_token(self, id: str) -> None:
        self._transport.run(operations.revoke_token(id))

    def events(self, after: str | None = None) -> Iterator[dict[str, Any]]:
        """Follows the events of all the calls that the key can see, from now on or after an event's `position`."""
        return iter(EventStream(self._transport, after))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Call:
    """A call that has been started. It goes on whatever becomes of this object or this process."""

    def __init__(self, transport: Transport, id: str) -> None:
        self._transport = transport
        self.id = id

    def __repr__(self) -> str:
        return f"Call({self.id!r})"

    def result(self, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """Waits for the tool's result, or raises ToolError."""
        return bare_result(self.response(timeout))

    def response(self, timeout: float = DEFAULT_TIMEOUT) -> Response:
        """Waits for the whole response, with its files and flags. A failed call's has `error`."""
        return self._transport.run(operations.wait_for_response(self.id, timeout))

    def status(self) -> str:
        return self._transport.run(operations.status(self.id))

    def cancel(self) -> Response:
        """Returns the response so far, whose `status` shows if the call had already ended."""
        return self._transport.run(operations.cancel(self.id, self._transport.settings.caller))

    def events(self, timeout: float = DEFAULT_TIMEOUT) -> Iterator[Event]:
        """Yields what has happened to the call, and then follows it to its end."""
        events = CallEvents(self.id, timeout)
        while not events.is_finished:
            yield from self._transport.run(events.next_events())
