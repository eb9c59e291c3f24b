"""Runs one call in this process. Stdin has the handler on one line and then the parameters, and stdout gets the result."""

from __future__ import annotations

import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from toolbus import Context

from .channel import ask_on_channel, claim_channel
from .failures import report_failure
from .function import ToolFunction, import_functions

IS_DURABLE = os.environ.get("TOOLBUS_DURABLE") == "1"
if IS_DURABLE:
    from . import durable


def main(handlers: list[str], properties: list[str] | None) -> None:
    if IS_DURABLE:
        durable.install()
    sys.exit(run_call(lambda handler: ToolFunction(import_functions(handlers, properties)[handler], properties)))


def run_call(find_function: Callable[[str], ToolFunction]) -> int:
    """Returns the code to exit with."""
    result_descriptor = divert_stdout()
    with open(0, "rb", closefd=False) as stdin:
        handler, _, parameters = stdin.read().partition(b"\n")
    process = os.getpid()
    claim_channel()
    try:
        if IS_DURABLE:
            durable.start_run(read_context_fields()["replay"])
        function = find_function(handler.decode())
        if IS_DURABLE:
            durable.finish_import()
        result = function.start(parameters, read_context)
        if inspect.iscoroutine(result):
            result = importlib.import_module("asyncio").run(result)
        code, output = 0, function.encode_result(result)
    except BaseException as error:  # noqa: BLE001
        code, output = report_failure(error)
    # A process that the tool has forked may end here too.
    if os.getpid() == process:
        with open(result_descriptor, "wb") as stdout:
            stdout.write(output)
    return code


def divert_stdout() -> int:
    """Sends what the tool prints to stderr, and returns a descriptor for the original stdout."""
    result_descriptor = os.dup(1)
    os.dup2(2, 1)
    return result_descriptor


def read_context() -> Context:
    return Context(read_context_fields(), durable.exchange if IS_DURABLE else ask_on_channel)


def read_context_fields() -> Any:
    with open(os.environ["TOOLBUS_CONTEXT"], "rb") as file:
        return json.load(file)
