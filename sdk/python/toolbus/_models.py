"""What the clients return."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from ._errors import ResultWarning, ToolError, read_error

ARTIFACT_URI = "toolbus://artifacts/"
UNFINISHED = ("pending", "pending_approval", "running")
CAVEATS = {
    "masked": "some of its values were masked",
    "truncated": "there is more than it holds",
    "result_repaired": "a broken character or a repeated key in it was repaired",
}


@dataclass(frozen=True)
class Artifact:
    """A stored file. Pass it as a tool's parameter, or give its `uri` to a model."""

    id: str
    name: str | None
    media_type: str
    size: int

    @property
    def uri(self) -> str:
        return ARTIFACT_URI + self.id

    def to_reference(self) -> dict[str, Any]:
        return {"$artifact": self.id, "name": self.name}

    @classmethod
    def from_reference(cls, reference: dict[str, Any]) -> Artifact:
        return cls(reference["$artifact"], reference.get("name"), reference["media_type"], reference["bytes"])


@dataclass(frozen=True)
class Event:
    """Something that has happened to a call.

    `type` is `admitted`, `approval_required`, `approved`, `started`, `progress`, `retrying`, `worker_lost`,
    `handed_back`, `fell_back` or `finished`. Only a `progress` event has the other two fields.
    """

    type: str
    progress: float | None = None
    message: str | None = None


@dataclass(frozen=True)
class Response:
    """A call's outcome, or its state so far."""

    invocation_id: str
    tool_id: str
    tool_version: str | None
    status: str
    result: Any
    error: ToolError | None
    cached: bool
    attempts: int
    artifacts: list[Artifact]
    sources: list[dict[str, Any]]
    execution_metadata: dict[str, Any]
    steps: dict[str, Any]
    metadata: Any

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> Response:
        return cls(
            invocation_id=body["invocation_id"],
            tool_id=body["tool_id"],
            tool_version=body["tool_version"],
            status=body["status"],
            result=body["result"],
            error=body["error"] and read_error(body),
            cached=body["cached"],
            attempts=body["attempts"],
            artifacts=[Artifact.from_reference(reference) for reference in body["artifacts"]],
            sources=body["sources"],
            execution_metadata=body["execution_metadata"],
            steps=body.get("steps", {}),
            metadata=body.get("metadata"),
        )

    @property
    def is_finished(self) -> bool:
        return self.status not in UNFINISHED


def bare_result(response: Response) -> Any:
    """Returns the result, or raises the error. The response's flags would be lost here, so each becomes a warning."""
    if response.error:
        raise response.error
    for flag, caveat in CAVEATS.items():
        if response.execution_metadata.get(flag):
            # The warning points at whoever called the client's method.
            warnings.warn(
                f"the result of {response.tool_id} is flagged `{flag}`: {caveat}", ResultWarning, stacklevel=3
            )
    return response.result
