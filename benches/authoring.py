"""Times what a tool's author waits for, against a running `toolbus dev`: `python benches/authoring.py BINARY`."""

from __future__ import annotations

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import START_TIMEOUT_SECONDS, running

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
ROUNDS = 5
PYTHON_TOOL = "from toolbus import tool\n@tool\ndef probe(word: str = 'MARK') -> str: return word\n"
NODE_TOOL = "import { tool } from 'toolbus';\nexport const probe = tool({ description: 'A.', run: () => 'MARK' });\n"
# Each project that is measured, the example that it starts from, and the file that is saved again and again.
PROJECTS = [
    ("one Python file", None, "probe.py", PYTHON_TOOL),
    ("examples/shop", "shop", "shop/probe.py", PYTHON_TOOL),
    ("examples/timesheets", "timesheets", "src/probe.ts", NODE_TOOL),
]


def seconds_until_answered(binary: str, mark: str) -> float:
    """Calls the tool until it returns `mark`."""
    began = time.monotonic()
    while mark not in subprocess.run([binary, "invoke", "probe"], capture_output=True, text=True, check=False).stdout:
        if time.monotonic() - began > START_TIMEOUT_SECONDS:
            raise TimeoutError(f"the tool never returned {mark}")
    return time.monotonic() - began


def wait_until_idle(log: Path, times: int) -> None:
    deadline = time.monotonic() + 10 * START_TIMEOUT_SECONDS
    while log.read_text().count("watching for changes") < times:
        if time.monotonic() > deadline:
            raise TimeoutError(log.read_text())
        time.sleep(0.01)


def measure(binary: str, project: Path, file: Path, source: str) -> list[float]:
    """Gives the median seconds from a save to its registration, to its first answer, and of a later call."""
    log = project.with_name("watch.log")
    file.write_text(source)
    rounds = []
    with running([binary, "tool", "add", "--watch", str(project)], log):
        wait_until_idle(log, 1)
        for number in range(ROUNDS):
            mark = f"save {number}"
            began = time.monotonic()
            file.write_text(source.replace("MARK", mark))
            wait_until_idle(log, number + 2)
            registered = time.monotonic() - began
            answered = registered + seconds_until_answered(binary, mark)
            later = statistics.median(seconds_until_answered(binary, mark) for _ in range(9))
            rounds.append((registered, answered, later))
    return [statistics.median(column) for column in zip(*rounds)]


def main() -> None:
    binary = str(Path(sys.argv[1]).resolve())
    for name, example, file, source in PROJECTS:
        with tempfile.TemporaryDirectory() as folder:
            project = Path(folder, "project")
            if example:
                shutil.copytree(EXAMPLES / example, project)
            project.mkdir(exist_ok=True)
            registered, answered, later = measure(binary, project, project / file, source)
        print(f"{name}: registered in {registered:.2f} s, answered in {answered:.2f} s, then {later * 1000:.0f} ms")


if __name__ == "__main__":
    main()
