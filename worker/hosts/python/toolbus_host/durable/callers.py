"""Tells from the stack who is asking for the time or for random bytes."""

from __future__ import annotations

import os
import sys
from types import FrameType

from ..failures import SCRIPT_FILE_PREFIX, TOOL_FOLDER


def is_users(frame: FrameType | None) -> bool:
    """Whether this frame runs the tool's own code, a script or text that one of them executes, and not a library."""
    return frame is not None and frame.f_code.co_filename.startswith((TOOL_FOLDER, SCRIPT_FILE_PREFIX, "<string>"))


def innermost_import() -> FrameType | None:
    """Returns the frame of the module that is being imported, if one is."""
    frame = sys._getframe()
    while frame.f_back:
        if frame.f_code.co_name == "<module>" and frame.f_back.f_code.co_filename.startswith("<frozen importlib"):
            return frame
        frame = frame.f_back
    return None


def place_of(frame: FrameType) -> str:
    return f"{os.path.relpath(frame.f_code.co_filename, TOOL_FOLDER)}:{frame.f_lineno}"
