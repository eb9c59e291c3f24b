"""Tells the worker why a call has failed. The traceback goes to the log, and a short report takes the result's place."""

from __future__ import annotations

import errno
import json
import os
import re
import sys
import traceback
from collections.abc import Iterable
from types import TracebackType

from toolbus import ToolError
from toolbus._errors import NOT_APPROVED

BAD_INPUT = 64
HOST_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
TOOL_FOLDER = os.getcwd() + os.sep
# The file name of any code that a caller has sent starts with this.
SCRIPT_FILE_PREFIX = "<script"


class HostError(Exception):
    """The tool's author must change something. The message says what, and needs no traceback."""


class ScriptError(Exception):
    """The code that the caller has sent has failed. The message has several lines, and needs no traceback."""


class InvalidParameters(Exception):
    """Each problem is the path to a value within the parameters, and what is wrong with that value."""

    def __init__(self, problems: Iterable[tuple[Iterable[object], str]]) -> None:
        super().__init__()
        self.problems = [(to_pointer(path), message) for path, message in problems]


def to_pointer(path: Iterable[object]) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def report_failure(error: BaseException) -> tuple[int, bytes]:
    """Logs `error`. Returns the exit code that it stands for, and the report that `sandbox/host.rs` reads."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF, b""
        print(error.code, file=sys.stderr)
        return 1, b""
    # A task group wraps even the only exception of its tasks.
    while len(getattr(error, "exceptions", ())) == 1 and type(error).__name__.endswith("ExceptionGroup"):
        error = error.exceptions[0]  # type: ignore[attr-defined]
    if isinstance(error, InvalidParameters):
        return BAD_INPUT, encode_report({"parameters": error.problems})
    if isinstance(error, ScriptError):
        return BAD_INPUT, encode_report({"script": str(error)})
    if isinstance(error, ToolError) and is_callers_mistake(error):
        return BAD_INPUT, encode_report({"message": str(error)})
    if not isinstance(error, HostError):
        log_traceback(type(error), error, error.__traceback__)
    return 1, encode_report({"message": summarize(error)})


def is_callers_mistake(error: ToolError) -> bool:
    """A child's failure is the calling tool's own. A denied approval is not, and another attempt would ask again."""
    return error.tool_id is None or error.code == NOT_APPROVED


def encode_report(report: dict[str, object]) -> bytes:
    return json.dumps(report, ensure_ascii=False).encode(errors="replace")


def summarize(error: BaseException) -> str:
    text = re.sub(rf"(?<![\w/]){re.escape(TOOL_FOLDER)}", "", str(error))
    if isinstance(error, OSError) and error.errno == errno.EROFS:
        text += ". A tool can write only to its temporary folder, and can return what it wrote as a toolbus.File"
    if isinstance(error, HostError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def log_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Leaves out the host's own frames, and those with which it imports the tool."""
    while trace and (
        trace.tb_frame.f_code.co_filename.startswith((HOST_FOLDER, "<"))
        or trace.tb_frame.f_globals.get("__name__") == "importlib"
    ):
        trace = trace.tb_next
    traceback.print_exception(kind, error, trace)
