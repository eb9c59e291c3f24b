"""What the adapters for agent frameworks share: listing tools for a model, and running a model's calls."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, TypedDict

from . import _json
from . import _operations as operations
from ._errors import NOT_FOUND, WRONG_STATE, build_error, timeout_error
from ._models import UNFINISHED, Artifact
from ._operations import DEFAULT_TIMEOUT, Deadline
from ._transport import BaseClient, Operation, Pause, Request

APPROVAL_POLL_SECONDS = 1.0


class AdapterOptions(TypedDict, total=False):
    search: bool
    """Offers only `search_tools` and `call_tool`. Without it, they replace a list of over 128 tools."""
    pause: bool
    """False waits for an approver inside the call, and does not pause the run."""
    images: bool
    """False only names each image, for a model that cannot see."""
    timeout: float
    """How many seconds to wait for one call."""


@dataclass(frozen=True)
class CallAddress:
    """Identifies a model's call. The coordinator adds the caller, the tool and the arguments to make its id."""

    call_id: str
    place: object
    """Any JSON that gives the conversation and the reply's place in it. With None, a call at any place matches."""
    attempt_id: str | None = None
    """Given if another conversation may have the same place."""

    @property
    def path(self) -> str:
        return f"/v1/agent-calls/{_digest(self.call_id)}"

    @property
    def query(self) -> dict[str, Any]:
        return {"place": None if self.place is None else _digest(self.place)}


@dataclass(frozen=True)
class Answer:
    """What has become of a model's call."""

    invocation_id: str | None
    status: str
    approval_id: str | None
    content: list[dict[str, str]]
    artifacts: list[dict[str, Any]]

    @property
    def is_error(self) -> bool:
        return self.status != "success"

    @property
    def text(self) -> str | None:
        """The content as one text, unless it has an image."""
        is_text = all(part["type"] == "text" for part in self.content)
        return "\n".join(part["text"] for part in self.content) if is_text else None

    @property
    def record(self) -> dict[str, Any]:
        """What the application, and not the model, is told of the call."""
        uris = [Artifact.from_reference(reference).uri for reference in self.artifacts]
        return {"invocation_id": self.invocation_id, "artifacts": uris}


class Adapter:
    def __init__(self, client: BaseClient | None, options: AdapterOptions) -> None:
        if unknown := options.keys() - AdapterOptions.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)!r}")
        self.transport = (client or BaseClient())._transport
        self.pauses = options.get("pause", True)
        self._caller = self.transport.settings.caller
        self._options = options

    def list_tools(self) -> Operation[list[dict[str, Any]]]:
        """Returns each tool's `name`, `description` and `parameters`, in a form that the model APIs accept."""
        listing = {None: None, True: "search", False: "all"}[self._options.get("search")]
        items = yield from operations.list_all("/v1/tools", {**self._caller, "format": "openai", "tools": listing})
        return [item["function"] for item in items]

    def run(self, address: CallAddress, name: str, arguments: object, *, may_pause: bool) -> Operation[Answer]:
        """Returns the outcome. If `may_pause`, it also returns when an approver is needed, with `approval_id`."""
        deadline = Deadline(self._options.get("timeout", DEFAULT_TIMEOUT))
        while True:
            answer = yield from self._post(address, name, arguments, deadline.next_wait())
            if answer.status not in UNFINISHED or answer.approval_id and may_pause and self.pauses:
                return answer
            if not deadline.next_wait():
                raise timeout_error(answer.invocation_id)
            if answer.approval_id:
                yield Pause(APPROVAL_POLL_SECONDS)

    def request_approval(self, address: CallAddress, name: str, arguments: object) -> Operation[Answer]:
        """Makes the call only if it must wait for approval."""
        return self._post(address, name, arguments, None)

    def find(self, address: CallAddress) -> Operation[str | None]:
        """Returns the invocation id of the call at this address, if it has been made."""
        reply = yield Request("GET", address.path, {**self._caller, **address.query})
        return None if reply.is_refused_with(NOT_FOUND) else str(reply.json()["invocation_id"])

    def withdraw(self, invocation_id: str | None) -> Operation[None]:
        """Cancels a call that the application has denied, so that no approver can let it run afterwards."""
        if invocation_id is None:
            return
        response = yield from operations.cancel(invocation_id, self._caller)
        if not response.is_finished:
            response = yield from operations.wait_for_response(invocation_id, DEFAULT_TIMEOUT)
        # A workflow has begun before one of its steps waits for approval.
        is_stopped_workflow = response.steps and response.status == "cancelled"
        if response.attempts and not is_stopped_workflow:
            message = (
                f"the call {invocation_id} cannot be denied or changed, since it was approved in toolbus and has run. "
                "Resume with it approved, so that the model learns its outcome"
            )
            raise build_error(WRONG_STATE, message, invocation_id)

    def _post(self, address: CallAddress, name: str, arguments: object, wait: float | None) -> Operation[Answer]:
        query = {**self._caller, **address.query, "wait": wait, "images": self._options.get("images")}
        body = {"name": name, "arguments": arguments, "attempt_id": address.attempt_id, "only_for_approval": wait is None}
        fields = (yield Request("POST", address.path, query, _json.dumps(body))).json()
        return Answer(**{name: fields[name] for name in Answer.__annotations__})


def _digest(value: object) -> str:
    return hashlib.sha256(_json.dumps(value).encode()).hexdigest()[:32]
