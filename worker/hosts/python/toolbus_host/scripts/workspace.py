"""A script's working folder: the files that come into it, and those that go back to the caller."""

from __future__ import annotations

import os
import stat
import sys

# The worker fails a call that leaves more than this in $TOOLBUS_OUT.
MAX_OUT_FILES = 100
MAX_OUT_BYTES = 50 << 20
MAX_NAMES_SHOWN = 10


class Workspace:
    def __init__(self) -> None:
        self.folder = os.path.join(os.environ["TMPDIR"], "work")
        # The name that each input has here, by its artifact's id and extension.
        self.input_names: dict[str, str] = {}
        # The version of each file that the caller already has, by its name.
        self.known: dict[str, tuple[int, ...]] = {}
        sys.path.append(self.folder)

    def enter(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        os.chdir(self.folder)

    def add_input(self, path: str) -> str:
        """Copies a file parameter, whose own path lasts for only one run. Returns its name here."""
        import shutil

        artifact = os.path.basename(path)
        extension = os.path.splitext(artifact)[1]
        name = self.input_names.setdefault(artifact, f"input_{len(self.input_names) + 1}{extension}")
        copy = os.path.join(self.folder, name)
        shutil.copyfile(path, copy)
        self.known[name] = version_of(os.stat(copy))
        return name

    def take_changes(self) -> list[tuple[str, str]]:
        """Returns the name and path of each new or changed file. Hidden files and links do not count."""
        changes = []
        current = {}
        for folder, subfolders, names in os.walk(self.folder):
            subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
            for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
                status = os.lstat(path)
                name = os.path.relpath(path, self.folder)
                current[name] = version_of(status)
                if stat.S_ISREG(status.st_mode) and current[name] != self.known.get(name):
                    changes.append((name, path))
        self.known = current
        return sorted(changes)


def version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Outbound:
    """Fills $TOOLBUS_OUT up to the worker's limits, so that too many files do not cost the script its result."""

    def __init__(self) -> None:
        self.folder = os.environ["TOOLBUS_OUT"]
        present = [os.path.join(folder, name) for folder, _, names in os.walk(self.folder) for name in names]
        self.files_left = MAX_OUT_FILES - len(present)
        self.bytes_left = MAX_OUT_BYTES - sum(os.lstat(path).st_size for path in present)
        self.left_out: list[str] = []

    def add_file(self, name: str, path: str) -> None:
        if self.has_room(os.path.getsize(path)):
            self.add_content(name, read(path))
        else:
            self.left_out.append(name)

    def add_content(self, name: str, content: bytes) -> None:
        stem, extension = os.path.splitext(name)
        path = os.path.join(self.folder, name)
        number = 1
        while os.path.lexists(path):
            # The result may already have stored this very file.
            if os.path.isfile(path) and read(path) == content:
                return
            number += 1
            path = os.path.join(self.folder, f"{stem}-{number}{extension}")
        if not self.has_room(len(content)):
            self.left_out.append(name)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
        self.files_left -= 1
        self.bytes_left -= len(content)

    def has_room(self, size: int) -> bool:
        return self.files_left > 0 and size <= self.bytes_left

    def explain_left_out(self) -> str:
        names = ", ".join(self.left_out[:MAX_NAMES_SHOWN])
        if len(self.left_out) > MAX_NAMES_SHOWN:
            names += f" and {len(self.left_out) - MAX_NAMES_SHOWN} more"
        return f"A call returns at most {MAX_OUT_FILES} files of {MAX_OUT_BYTES >> 20} MiB in all. Left out: {names}."


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
