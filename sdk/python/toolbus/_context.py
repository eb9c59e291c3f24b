"""What a tool knows of its call, and what it can ask of its worker."""

from __future__ import annotations

from _thread import allocate_lock
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._calls import build_call, build_calls, read_answers, send_calls, warn_of_notice
from ._errors import ContextError
from ._memory import Memory

if TYPE_CHECKING:
    from ._call_batcher import CallBatcher


class Context:
    """A parameter with this annotation gets the call's context, and is not part of the tool's schema."""

    Error = ContextError

    invocation_id: str
    tool_id: str
    tool_version: str | None
    attempt: int
    deadline: str
    """When the call times out, in RFC 3339."""
    tenant_id: str
    agent_did: str | None
    session_id: str | None
    project_id: str | None
    user_id: str | None
    """The user, if the caller's key or token vouches for them."""
    claimed_user_id: str | None
    """The user that the request named, verified or not."""
    tool_context: Any
    fencing_token: int | None
    traceparent: str | None
    checkpoint: Any
    """The state that an earlier attempt saved."""
    documents: list[dict[str, Any]]

    def __init__(self, fields: Mapping[str, Any], exchange: Callable[[dict[str, Any]], Mapping[str, Any]]) -> None:
        """`exchange` sends the worker a message, and returns its answer."""
        self.__dict__.update(fields)
        self._exchange = exchange
        self._lock = allocate_lock()
        self._batcher: CallBatcher | None = None
        self._unfinished_calls = 0

    @property
    def memory(self) -> Memory:
        """The values that the tool keeps for this call's owner and session."""
        return Memory(self._ask)

    def call(self, tool_id: str, parameters: object = None, *, version: str | None = None) -> Any:
        """Calls a tool that `permissions.tools` allows. Returns its result, or raises `ToolError`."""
        calls = [build_call(tool_id, parameters, version)]
        return read_answers(calls, send_calls(self._send, calls), warn_of_notice)[0]

    def gather(self, calls: Iterable[tuple[str, Any]], return_exceptions: bool = False) -> list[Any]:
        """Runs `(tool_id, parameters)` pairs in parallel, waits for all, and returns their results in order.

        It raises the first failed call's `ToolError`, unless `return_exceptions` puts each in its result's place.
        """
        built = build_calls(calls)
        return read_answers(built, send_calls(self._send, built), warn_of_notice, return_exceptions)

    async def acall(self, tool_id: str, parameters: object = None, *, version: str | None = None) -> Any:
        """Does what `call` does without blocking the event loop. The calls of one `asyncio.gather` run in parallel."""
        from ._call_batcher import CallBatcher

        self._batcher = self._batcher or CallBatcher(self._send)
        call = build_call(tool_id, parameters, version)
        self._unfinished_calls += 1
        try:
            answer = await self._batcher.answer(call)
        finally:
            self._unfinished_calls -= 1
        return read_answers([call], [answer], warn_of_notice)[0]

    def save(self, state: object, name: str | None = None, expires_in_seconds: float | None = None) -> None:
        """Saves a checkpoint, and returns once it is durable."""
        self._ask(checkpoint=state, name=name, expires_in_seconds=expires_in_seconds)

    def progress(self, percent: float, message: str | None = None) -> None:
        """Reports progress, from 0 to 100."""
        self._ask(progress=percent, message=message)

    def source(self, title: str | None = None, url: str | None = None) -> None:
        """Adds an entry to the response's `sources`."""
        self._ask(source={"title": title, "url": url})

    def read(self, *refs: str, query: str | None = None) -> list[dict[str, Any]]:
        """Fetches documents, each with its `ref`, `text` and `sha256`."""
        return list(self._ask(document={"refs": refs, "query": query})["documents"])

    def _send(self, message: dict[str, Any]) -> Mapping[str, Any]:
        with self._lock:
            return self._exchange(message)

    def _ask(self, **message: Any) -> Mapping[str, Any]:
        answer = self._send(message)
        if not answer["ok"]:
            raise ContextError(answer["code"], answer["error"])
        return answer
