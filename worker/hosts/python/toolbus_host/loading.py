"""Imports the files that hold a tool's functions."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from types import ModuleType

from .failures import HostError

# The name of a project's own folder, if that folder is a package.
ROOT_PACKAGE = "__project__"


class NeighbourGuard:
    """Refuses a name that is a file in several of these folders, since Python would give each of them the first."""

    def __init__(self, folders: list[str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        holders = [folder for folder in self.folders if path is None and PathFinder.find_spec(name, [folder])]
        elsewhere = [folder for folder in sys.path if folder not in self.folders]
        if len(holders) > 1 and not PathFinder.find_spec(name, elsewhere):
            first, second = map(os.path.relpath, holders[:2])
            raise HostError(
                f"`{name}` is a module both in {first} and in {second}: import it as `from . import {name}`, "
                "or register each folder by itself"
            )


def import_lone_file(file: str) -> ModuleType:
    """Imports the file of a tool that is not part of a project, as a module of its own folder."""
    folder, name = os.path.split(os.path.abspath(file))
    sys.path[:0] = dict.fromkeys([folder, os.getcwd()])
    return import_own_module(os.path.splitext(name)[0], file)


def import_project_files(files: list[str]) -> dict[str, ModuleType]:
    """Imports each file by the name that it would have once the project is installed."""
    root = os.getcwd()
    folders = dict.fromkeys(os.path.dirname(os.path.abspath(file)) for file in files)
    sys.path[:0] = [root, os.path.join(root, "src")]
    # A file outside any package may import its neighbours as a script does, but they hide no other module.
    script_folders = [folder for folder in folders if not is_package(folder) and folder not in sys.path]
    sys.path += script_folders
    if len(script_folders) > 1:
        sys.meta_path.insert(0, NeighbourGuard(script_folders))
    if is_package(root):
        spec = importlib.util.spec_from_file_location(ROOT_PACKAGE, os.path.join(root, "__init__.py"))
        assert spec and spec.loader
        sys.modules[ROOT_PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[ROOT_PACKAGE])
    return {file: find_imported(file) or import_own_module(module_name(file), file) for file in files}


def is_package(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "__init__.py"))


def module_name(file: str) -> str:
    parts = os.path.splitext(os.path.normpath(file))[0].split(os.sep)
    if parts[-1] == "__init__":
        parts.pop()
    if is_package("."):
        parts.insert(0, ROOT_PACKAGE)
    elif parts[0] == "src" and len(parts) > 1 and not is_package("src"):
        del parts[0]
    return ".".join(parts)


def find_imported(file: str) -> ModuleType | None:
    """Another file may have imported this one by another name, and a second import would run it twice."""
    path = os.path.abspath(file)
    return next((module for module in list(sys.modules.values()) if file_of(module) == path), None)


def file_of(module: object) -> str | None:
    # Reading an attribute would wake a module that loads itself lazily.
    return object.__getattribute__(module, "__dict__").get("__file__") if type(module) is ModuleType else None


def import_own_module(name: str, file: str) -> ModuleType:
    # A tool may well be called json.py, or be in a package called email.
    top = name.partition(".")[0]
    if not (file_of(sys.modules.get(top)) or "").startswith(os.getcwd() + os.sep):
        sys.modules.pop(top, None)
    module = importlib.import_module(name)
    if file_of(module) not in (None, os.path.abspath(file)):
        raise HostError(f"{file} cannot be imported, since `{name}` is the name of another module: rename it")
    return module
