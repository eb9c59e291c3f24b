"""What the two clients do, as operations for a transport to run."""

from __future__ import annotations

import dataclasses
import mimetypes
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

from . import _json
from ._errors import NOT_APPROVED, NOT_FOUND, WRONG_STATE, read_error, timeout_error
from ._models import ARTIFACT_URI, Artifact, Response
from ._transport import MAX_WAIT_SECONDS, Operation, Reply, Request

DEFAULT_TIMEOUT = 3600.0
# The names of the artifacts that hold a result which was too large for its response.
JSON_RESULT = "result.json"
TEXT_RESULT = "result.txt"

FileSource = str | os.PathLike[str] | bytes
ArtifactLike = Artifact | Mapping[str, Any] | str


class CallOptions(TypedDict, total=False):
    """The optional fields of a request."""

    tool_version: str
    idempotency_key: str
    priority: int
    expires_in_seconds: float
    run_at: str
    intent: str
    metadata: Any
    tool_context: Any
    resource_limits: Mapping[str, Any]
    permissions: Mapping[str, Any]
    document_context: Mapping[str, Any]
    resume_from: Mapping[str, Any]


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def next_wait(self) -> float:
        """How long the next request may be held."""
        return round(max(0.0, min(self._end - time.monotonic(), MAX_WAIT_SECONDS)), 3)


def build_request(
    tool_id: str, parameters: object, invocation_id: str | None, options: CallOptions, caller: Mapping[str, str]
) -> dict[str, Any]:
    if unknown := options.keys() - CallOptions.__annotations__.keys():
        raise TypeError(f"a call has no option {min(unknown)!r}: a tool's parameters go in one dict, after its name")
    return {
        "invocation_id": str(uuid.uuid4()) if invocation_id is None else invocation_id,
        "tool_id": tool_id,
        "parameters": parameters,
        "agent_context": caller,
        **options,
    }


def execution_path(invocation_id: str, ending: str = "") -> str:
    return f"/v1/executions/{quote(invocation_id, safe='')}{ending}"


def submit(request: dict[str, Any], wait: float) -> Operation[Response]:
    body = _json.dumps(request)
    reply = yield Request("POST", "/v1/executions", {"wait": wait}, body, invocation_id=request["invocation_id"])
    return Response.from_body(reply.json())


def call(request: dict[str, Any], timeout: float) -> Operation[Response]:
    deadline = Deadline(timeout)
    response = yield from submit(request, deadline.next_wait())
    while not response.is_finished:
        if not deadline.next_wait():
            raise timeout_error(response.invocation_id)
        reply = yield _response_request(response.invocation_id, deadline.next_wait())
        if reply.is_refused_with(NOT_FOUND):
            # A token cannot read a call for a user whom it only names, but it can send that call again.
            response = yield from submit(request, deadline.next_wait())
        else:
            response = _read_response(reply, response.invocation_id)
    return (yield from with_whole_result(response))


def wait_for_response(invocation_id: str, timeout: float) -> Operation[Response]:
    deadline = Deadline(timeout)
    while True:
        response = _read_response((yield _response_request(invocation_id, deadline.next_wait())), invocation_id)
        if response.is_finished:
            return (yield from with_whole_result(response))
        if not deadline.next_wait():
            raise timeout_error(invocation_id)


def _response_request(invocation_id: str, wait: float) -> Request:
    return Request("GET", execution_path(invocation_id, "/response"), {"wait": wait}, invocation_id=invocation_id)


def _read_response(reply: Reply, invocation_id: str) -> Response:
    # A wait can be refused while its call goes on, as when a token expires, so the error names the call.
    if refusal := reply.refusal():
        raise read_error({**refusal, "invocation_id": invocation_id})
    return Response.from_body(reply.json())


def with_whole_result(response: Response) -> Operation[Response]:
    """Fetches a result that was too large for its response."""
    last = response.artifacts[-1] if response.artifacts else None
    reference = response.result if isinstance(response.result, dict) else {}
    if last is None or last.name not in (JSON_RESULT, TEXT_RESULT) or reference.get("$artifact") != last.id:
        return response
    content = yield from download(last, None)
    return dataclasses.replace(response, result=_json.loads(content) if last.name == JSON_RESULT else content.decode())


def status(invocation_id: str) -> Operation[str]:
    reply = yield Request("GET", execution_path(invocation_id, "/status"))
    return str(reply.json()["status"])


def cancel(invocation_id: str, caller: Mapping[str, str]) -> Operation[Response]:
    query = {name: caller.get(name) for name in ("agent_did", "user_id")}
    reply = yield Request("POST", execution_path(invocation_id, "/cancel"), query)
    if reply.is_refused_with(WRONG_STATE):
        reply = yield _response_request(invocation_id, 0)
    # The route gives a refused call the status of its refusal, though this request has succeeded.
    body = reply.refusal()
    return Response.from_body(body if body and body.get("recorded") else reply.json())


def decide(invocation_id: str, decision: str, reason: str | None) -> Operation[Response]:
    reply = yield Request("POST", execution_path(invocation_id, f"/{decision}"), body=_json.dumps({"reason": reason}))
    if reply.was_resent and reply.is_refused_with(WRONG_STATE):
        # The first try may have arrived, and only its reply been lost.
        response = _read_response((yield _response_request(invocation_id, 0)), invocation_id)
        is_rejected = response.error is not None and response.error.code == NOT_APPROVED
        if is_rejected == (decision == "reject") and response.status != "cancelled":
            return response
    return Response.from_body(reply.json())


def list_all(path: str, query: Mapping[str, Any]) -> Operation[list[dict[str, Any]]]:
    items = []
    cursor = None
    while True:
        page = (yield Request("GET", path, {**query, "cursor": cursor})).json()
        items += page["items"]
        if not (cursor := page["next_cursor"]):
            return items


def search(query: str, filters: Mapping[str, Any], caller: Mapping[str, str]) -> Operation[list[dict[str, Any]]]:
    identity = {name: value for name, value in caller.items() if name != "session_id"}
    reply = yield Request("POST", "/v1/tools/search", identity, _json.dumps({"query": query, **filters}))
    return list(reply.json()["items"])


def mint_token(claims: Mapping[str, Any]) -> Operation[dict[str, Any]]:
    return dict((yield Request("POST", "/v1/tokens", body=_json.dumps(claims))).json())


def revoke_token(token_id: str) -> Operation[None]:
    (yield Request("DELETE", f"/v1/tokens/{quote(token_id, safe='')}")).raise_for_refusal()


def upload(source: FileSource, name: str | None, media_type: str | None) -> Operation[Artifact]:
    if not isinstance(source, bytes):
        name = name or Path(source).name
        source = Path(source).read_bytes()
    guessed, compression = mimetypes.guess_type(name or "")
    media_type = media_type or (None if compression else guessed) or "application/octet-stream"
    reply = yield Request("POST", "/v1/artifacts", {"name": name}, source, {"Content-Type": media_type})
    return Artifact.from_reference(reply.json())


def download(artifact: ArtifactLike, path: str | os.PathLike[str] | None) -> Operation[bytes]:
    if isinstance(artifact, Mapping):
        artifact = str(artifact["$artifact"])
    artifact_id = artifact.id if isinstance(artifact, Artifact) else artifact.removeprefix(ARTIFACT_URI)
    reply = yield Request("GET", f"/v1/artifacts/{quote(artifact_id, safe='')}")
    reply.raise_for_refusal()
    if path is not None:
        Path(path).write_bytes(reply.http.content)
    return bytes(reply.http.content)
