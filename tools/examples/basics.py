"""Small tools with which to try the cache, timeouts and errors."""

import sys
import time
from typing import Annotated

from pydantic import BaseModel, Field
from toolbus import tool


class TextStats(BaseModel):
    characters: int = Field(description="Unicode code points.")
    words: int = Field(description="Runs of characters between white space.")
    lines: int


class Slept(BaseModel):
    slept_seconds: float


@tool(
    version="1.2.0",
    tool_name="Text Statistics",
    category="computation",
    tags=["text", "count", "words"],
    examples=[{"intent": "how many words are in this paragraph", "parameters": {"text": "The quick brown fox"}}],
    side_effects="pure",
    cache={"ttl_seconds": 300},
)
def text_stats(text: str) -> TextStats:
    """Count the characters, words and lines of a text.

    Args:
        text: The text to measure.
    """
    return TextStats(characters=len(text), words=len(text.split()), lines=len(text.splitlines()))


@tool(
    version="1.2.0",
    tool_name="Sleep",
    category="testing",
    tags=["wait", "delay"],
    examples=[{"intent": "wait half a second", "parameters": {"seconds": 0.5}}],
    side_effects="pure",
)
def sleep(seconds: Annotated[float, Field(ge=0, le=86400)]) -> Slept:
    """Wait for a number of seconds. Use it to try timeouts and cancellation; a run is stopped after 30 seconds.

    Args:
        seconds: How long to wait.
    """
    time.sleep(seconds)
    return Slept(slept_seconds=seconds)


@tool(
    version="1.2.0",
    tool_name="Fail",
    category="testing",
    tags=["error"],
    examples=[
        {"intent": "see what a tool's failure looks like", "parameters": {"message": "out of paper"}, "error": "E3108"}
    ],
    side_effects="pure",
)
def fail(message: str = "failed on purpose", exit_code: Annotated[int, Field(ge=1, le=255)] = 1) -> None:
    """Fail on purpose, with a message and an exit code. Use it to try error handling.

    Args:
        message: Written to the log.
        exit_code: 64 means that the caller's input is wrong.
    """
    print(message, file=sys.stderr)
    sys.exit(exit_code)
