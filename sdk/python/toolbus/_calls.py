"""Makes a tool's calls of other tools, and reads their answers."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._errors import ResultWarning, ToolError, build_error

# The most calls that a worker takes in one request.
MAX_CALLS_PER_REQUEST = 1000


def build_call(tool_id: str, parameters: object = None, version: str | None = None) -> dict[str, Any]:
    if not isinstance(tool_id, str):
        raise TypeError(f"a tool's id must be text, and not a {type(tool_id).__name__}")
    call = {"tool_id": tool_id, "parameters": {} if parameters is None else parameters}
    if version is not None:
        call["tool_version"] = version
    return call


def build_calls(pairs: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    calls = []
    for pair in pairs:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError('gather takes a list of pairs, as in gather([("tool_id", {"name": "value"})])')
        calls.append(build_call(*pair))
    return calls


def send_calls(
    send: Callable[[dict[str, Any]], Mapping[str, Any]], calls: list[dict[str, Any]]
) -> list[Mapping[str, Any]]:
    """Returns an answer for each call. The refusal of a request is the answer to each of its calls."""
    if len(calls) == 1:
        return [send({"call": calls[0]})]
    answers: list[Mapping[str, Any]] = []
    for start in range(0, len(calls), MAX_CALLS_PER_REQUEST):
        batch = calls[start : start + MAX_CALLS_PER_REQUEST]
        answer = send({"calls": batch})
        answers += answer["answers"] if answer["ok"] else [answer] * len(batch)
    return answers


def read_answers(
    calls: list[dict[str, Any]],
    answers: list[Mapping[str, Any]],
    notify: Callable[[str], None],
    return_exceptions: bool = False,
) -> list[Any]:
    """Returns each call's result, and passes what the worker has said about it to `notify`."""
    results = []
    for call, answer in zip(calls, answers):
        for notice in answer.get("notices") or ():
            notify(f"{call['tool_id']}: {notice}")
        if answer["ok"]:
            results.append(answer.get("result"))
        elif return_exceptions:
            results.append(read_failure(call["tool_id"], answer))
        else:
            raise read_failure(call["tool_id"], answer)
    return results


def read_failure(tool_id: str, answer: Mapping[str, Any]) -> ToolError:
    message = f"the call of `{tool_id}` failed: {answer['error']}"
    error = build_error(answer["code"], message, answer.get("invocation_id"))
    error.tool_id = tool_id
    error.retryable = answer.get("retryable", False)
    error.details = answer.get("details") or {}
    return error


def warn_of_notice(notice: str) -> None:
    """Warns at the tool's own line. Unlike `warnings.warn`, this warns again in a resident process's later calls."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    warnings.warn_explicit(notice, ResultWarning, frame.f_code.co_filename, frame.f_lineno, module)
