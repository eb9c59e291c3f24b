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
from ._transport import BaseClient, Operation, Pause, Reply, Request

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


@dataclass(frozen=True)
class Answer:
    """What has become of a model's call."""

    invocation_id: str | None
    status: str
    approval_id: str | None
    needed_approval: bool
    content: list[dict[str, str]]
    artifacts: list[dict[str, Any]]

    @classmethod
    def read(cls, reply: Reply) -> Answer:
        fields = reply.json()
        return cls(**{name: fields[name] for name in cls.__annotations__})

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
        return self._list(tools={None: None, True: "search", False: "all"}[self._options.get("search")])

    def list_tools_that_may_wait(self) -> Operation[list[dict[str, Any]]]:
        return self._list(tools="all", may_need_approval=True)

    def run(self, address: CallAddress, name: str, arguments: object, *, may_pause: bool) -> Operation[Answer]:
        """Returns the outcome. If `may_pause`, it also returns when an approver is needed, with `approval_id`."""
        return self._wait(address, {"name": name, "arguments": arguments}, may_pause and self.pauses)

    def wait_for(self, address: CallAddress) -> Operation[Answer]:
        """Returns the outcome of the call that has been made at this address."""
        return self._wait(address, None, may_pause=False)

    def request_approval(self, address: CallAddress, name: str, arguments: object) -> Operation[Answer]:
        """Finds the call, or else makes it only if it must wait for approval."""
        call = {"name": name, "arguments": arguments, "only_for_approval": True}
        return Answer.read((yield self._request(address, call, 0)))

    def find(self, address: CallAddress) -> Operation[Answer | None]:
        """Returns the newest call at this address, which must have a place."""
        reply = yield self._request(address, None, 0)
        return None if reply.is_refused_with(NOT_FOUND) else Answer.read(reply)

    def withdraw(self, *calls: Answer | None) -> Operation[None]:
        """Cancels the calls that the application has denied, so that no approver can let one run afterwards."""
        responses = {}
        for call in calls:
            if call and call.invocation_id:
                responses[call.invocation_id] = yield from operations.cancel(call.invocation_id, self._caller)
        for invocation_id, response in responses.items():
            if not response.is_finished:
                response = yield from operations.wait_for_response(invocation_id, DEFAULT_TIMEOUT)
            # A workflow has begun before one of its steps waits for approval.
            is_stopped_workflow = response.steps and response.status == "cancelled"
            if response.attempts and not is_stopped_workflow:
                message = (
                    f"the call {invocation_id} cannot be denied or changed, since it has already started. "
                    "Resume with it approved as it ran, so that the model learns its outcome"
                )
                raise build_error(WRONG_STATE, message, invocation_id)

    def _list(self, **query: object) -> Operation[list[dict[str, Any]]]:
        items = yield from operations.list_all("/v1/tools", {**self._caller, "format": "openai", **query})
        return [item["function"] for item in items]

    def _wait(self, address: CallAddress, call: dict[str, object] | None, may_pause: bool) -> Operation[Answer]:
        deadline = Deadline(self._options.get("timeout", DEFAULT_TIMEOUT))
        while True:
            answer = Answer.read((yield self._request(address, call, deadline.next_wait())))
            if answer.status not in UNFINISHED or answer.approval_id and may_pause:
                return answer
            if not deadline.next_wait():
                raise timeout_error(answer.invocation_id)
            if answer.approval_id:
                yield Pause(APPROVAL_POLL_SECONDS)

    def _request(self, address: CallAddress, call: dict[str, object] | None, wait: float) -> Request:
        """Without `call`, the request only looks."""
        path = f"/v1/agent-calls/{_digest(address.call_id)}"
        place = None if address.place is None else _digest(address.place)
        query = {**self._caller, "place": place, "wait": wait, "images": self._options.get("images")}
        if call is None:
            return Request("GET", path, query)
        return Request("POST", path, query, _json.dumps({**call, "attempt_id": address.attempt_id}))


def _digest(value: object) -> str:
    return hashlib.sha256(_json.dumps(value).encode()).hexdigest()[:32]
