"""The exceptions that tools and clients raise and catch."""

from __future__ import annotations

from typing import Any

TOOL_NOT_FOUND = "E3001"
TOO_MANY_CALLS = "E3106"
TOOL_FAILED = "E3108"
NO_OUTCOME_YET = "E3115"
NOT_FOUND = "E3150"
WRONG_STATE = "E3151"
INVALID_KEY = "E3201"
NOT_APPROVED = "E3210"
MALFORMED = "E3405"
UNAVAILABLE = "E3901"


class ToolError(Exception):
    """A client or `context.call` raises this when a call fails or a request is refused.

    In a tool, raise it with a message when the caller has made a mistake. The caller gets the message, and nothing
    else. The call is not retried, and the circuit breaker does not count it.
    """

    code: str = TOOL_FAILED
    retryable: bool = False
    """Whether the call did nothing, and may be made again under a new id."""
    invocation_id: str | None = None
    tool_id: str | None = None
    """The tool that failed, if another tool has called it through its context."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.details: dict[str, Any] = {}


class CallTimeout(ToolError, TimeoutError):
    """The wait has ended before the call. The call goes on, and `invocation_id` names it."""


class ResultWarning(UserWarning):
    """A result is not simply what its tool returned: it was masked, truncated or repaired."""


def build_error(code: str, message: str, invocation_id: str | None = None) -> ToolError:
    error = (CallTimeout if code == NO_OUTCOME_YET else ToolError)(f"{code}: {message}")
    error.code = code
    error.invocation_id = invocation_id
    return error


def read_error(body: dict[str, Any]) -> ToolError:
    """Reads the `error` of a response, or of any other reply."""
    fields = body["error"]
    error = build_error(fields["code"], fields["message"], body.get("invocation_id"))
    error.retryable = fields.get("retryable", False)
    error.details = fields.get("details") or {}
    return error


def timeout_error(invocation_id: str | None) -> ToolError:
    message = f"the call {invocation_id} has no outcome yet. It goes on, so ask for it by its id, and do not repeat it"
    return build_error(NO_OUTCOME_YET, message, invocation_id)


class ContextError(Exception):
    """The worker has refused what a tool asked of its context. `code` is an error code, such as E3405."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
