"""Explains a script's error to the model that wrote it, with the script's own lines and none of the host's."""

from __future__ import annotations

import linecache
import traceback

from ..failures import SCRIPT_FILE_PREFIX, HostError
from .output import Output, shorten

# Together these stay below the 8 KiB that `sandbox/ending.rs` passes on.
MAX_SUMMARY_BYTES = 1500
MAX_SOURCE_LINE_BYTES = 160
MAX_PLACES = 6
MAX_CAUSE_BYTES = 400
MAX_OUTPUT_BYTES = 3500

USE_GATHER = "Those calls have been made, since tools return their results directly. Use tools.gather instead."
# Each entry has the words from an error or from its source lines, and what to do about that error.
ADVICE = (
    ("'return' outside function", "Assign to `result`, and call sys.exit() to stop early."),
    ("EOFError: EOF when reading a line", "Nobody can answer input(). Put the value in the code."),
    ("ModuleNotFoundError", "Packages cannot be installed from here, so use one that is present."),
    ("gather takes a list of pairs", "tools.NAME() makes its call at once, so it cannot be given to gather."),
    ("cannot import name 'tools'", "`tools` needs no import."),
    ("FileNotFoundError", "The files that you have passed are in the list `files`, as in open(files[0])."),
    ("asyncio.gather(tools.", USE_GATHER),
    ("asyncio.gather(*[tools.", USE_GATHER),
    ("asyncio.gather(*(tools.", USE_GATHER),
    ("asyncio.run() cannot be called from a running", "Code that has a top-level `await` must await this too."),
)


def explain_error(error: BaseException, file_name: str, output: Output) -> str:
    lines = [shorten(summarize(error), MAX_SUMMARY_BYTES), *describe_places(error, file_name)]
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and find_places(cause):
        lines.append(f"It followed {shorten(summarize(cause), MAX_CAUSE_BYTES)}")
        lines.append(describe_places(cause, file_name)[-1])
    explanation = "\n".join(lines)
    lines += [advice for words, advice in ADVICE if words in explanation][:1]
    if printed := output.text(MAX_OUTPUT_BYTES):
        lines += ["Output so far:", printed.rstrip("\n")]
    return "\n".join(lines)


def summarize(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"The code called sys.exit({error.code!r})"
    if isinstance(error, HostError):
        return str(error)
    try:
        text = error.msg if isinstance(error, SyntaxError) else str(error)
    except Exception:  # noqa: BLE001
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def find_places(error: BaseException) -> list[tuple[str, int, str]]:
    """Returns the file, line and function of each of the script's frames, from the outermost."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno, "<module>"))
    return [place for place in places if place[0].startswith(SCRIPT_FILE_PREFIX)]


def describe_places(error: BaseException, file_name: str) -> list[str]:
    lines = []
    places = find_places(error)
    left_out = len(places) - MAX_PLACES
    if left_out > 0:
        del places[1 : 1 + left_out]
    for file, line, function in places:
        call = "" if file == file_name else " of an earlier call"
        within = "" if function == "<module>" else f", in {function:.60}"
        source = shorten(linecache.getline(file, line).strip(), MAX_SOURCE_LINE_BYTES).replace("\n", " ")
        lines.append(f"  line {line}{call}{within}: {source}")
    if left_out > 0:
        lines.insert(1, f"  [{left_out} more frames]")
    return lines
