"""The functions of `run_script` and `python_session`. Nothing here imports a library that the code does not."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from toolbus import Context, ToolError

from ..failures import SCRIPT_FILE_PREFIX, ScriptError
from ..results import to_json_value
from .compiling import compile_script
from .errors import explain_error
from .figures import Figures
from .output import Output, shorten
from .tools import Tools
from .workspace import Outbound, Workspace

# The variable that a session's last expression is assigned to.
LAST_VALUE = "__last_value__"
MAX_REPR_BYTES = 10_000


def run_script(code: str, files: Any = None, *, context: Context) -> Any:
    return Interpreter(is_session=False).run(code, files or [], context)


def python_session(code: str, files: Any = None, *, context: Context) -> Any:
    return session_interpreter().run(code, files or [], context)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def session_interpreter() -> Interpreter:
    """A session has its process to itself."""
    return Interpreter(is_session=True)


class Interpreter:
    """Takes over the process for the caller's code, which runs as the module `__main__`."""

    def __init__(self, is_session: bool) -> None:
        self.is_session = is_session
        self.runs = 0
        self.workspace = Workspace()
        self.output = Output()
        self.figures = Figures()
        self.tools = Tools(self.output)
        self.loop: Any = None
        main = ModuleType("__main__")
        self.variables = vars(main)
        self.variables.update(ToolError=ToolError, files=[])
        sys.modules["__main__"] = main
        # Models often write `import tools`.
        sys.modules["tools"] = self.tools  # type: ignore[assignment]

    def run(self, code: str, files: list[str], context: Context) -> dict[str, object]:
        self.runs += 1
        file_name = f"{SCRIPT_FILE_PREFIX} {self.runs}>" if self.is_session else f"{SCRIPT_FILE_PREFIX}>"
        self.workspace.enter()
        if files:
            self.variables["files"] = [self.workspace.add_input(path) for path in files]
        self.tools._context = context
        self.variables["tools"] = self.tools
        try:
            with self.output.capture():
                self.execute(code, file_name)
                result = self.read_result()
                self.send_files()
        except BaseException as error:  # noqa: BLE001
            self.figures.discard()
            raise ScriptError(explain_error(error, file_name, self.output)) from None
        return {"result": result, "output": self.output.text()}

    def execute(self, code: str, file_name: str) -> None:
        result_name = LAST_VALUE if self.is_session else "result"
        self.variables.pop(LAST_VALUE, None)
        compiled = compile_script(code, file_name, result_name, keeps_last_expression=self.is_session)
        try:
            # Code that has `await` at its top level gives a coroutine, and any other gives None.
            coroutine = eval(compiled, self.variables)
            if coroutine is not None:
                self.run_coroutine(coroutine)
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise

    def run_coroutine(self, coroutine: Any) -> None:
        """A session keeps one loop, since its variables may be bound to it."""
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        self.loop.run_until_complete(coroutine)

    def read_result(self) -> object:
        if not self.is_session:
            return to_json_value(self.variables.get("result"))
        value = self.variables.pop(LAST_VALUE, None)
        # Showing an iterator must not use it up.
        if not isinstance(value, Iterator):
            with contextlib.suppress(Exception):
                return to_json_value(value)
        return shorten(repr(value), MAX_REPR_BYTES)

    def send_files(self) -> None:
        # The code may have left a file open, with its end in a buffer.
        for value in list(self.variables.values()):
            if issubclass(type(value), io.IOBase):
                with contextlib.suppress(OSError, ValueError):
                    value.flush()
        outbound = Outbound()
        for number, image in enumerate(self.figures.take(), 1):
            outbound.add_content(f"figure_{number}.png", image)
        for name, path in self.workspace.take_changes():
            outbound.add_file(name, path)
        if outbound.left_out:
            self.output.note(outbound.explain_left_out())
