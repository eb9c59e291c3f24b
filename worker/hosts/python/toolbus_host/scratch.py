"""Copies the scratch files that an import has left, such as matplotlib's list of fonts, into each forked call."""

from __future__ import annotations

import os
import stat

MAX_BYTES = 1 << 20
MAX_ENTRIES = 100


def list_scratch() -> dict[str, os.stat_result]:
    """Lists every scratch file and folder, with each folder before what it holds."""
    found = {}
    pending = [os.environ["TMPDIR"], os.environ["TOOLBUS_OUT"], "/tmp", "/dev/shm"]
    # A mount may lie beneath one of these.
    devices = {os.stat(folder).st_dev for folder in pending}
    while pending:
        with os.scandir(pending.pop()) as listing:
            for entry in listing:
                status = entry.stat(follow_symlinks=False)
                if status.st_dev in devices:
                    found[entry.path] = status
                    pending += [entry.path] if stat.S_ISDIR(status.st_mode) else []
    return found


class ScratchCopy:
    """What has been added to the scratch space since `before` was listed."""

    def __init__(self, before: dict[str, os.stat_result]) -> None:
        added = {path: status for path, status in list_scratch().items() if path not in before}
        self.is_complete = (
            len(added) <= MAX_ENTRIES
            and sum(status.st_size for status in added.values()) <= MAX_BYTES
            and all(stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode) for status in added.values())
        )
        self.entries: list[tuple[str, int, bytes | None]] = []
        for path, status in added.items() if self.is_complete else ():
            if stat.S_ISDIR(status.st_mode):
                self.entries.append((path, status.st_mode, None))
            else:
                with open(path, "rb") as file:
                    self.entries.append((path, status.st_mode, file.read()))

    def restore(self) -> None:
        for path, mode, content in self.entries:
            if content is None:
                os.makedirs(path, mode, exist_ok=True)
            else:
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                    file.write(content)
