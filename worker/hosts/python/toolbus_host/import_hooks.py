"""Adjusts a module once it has been imported, so that the host need not import what a tool may never use."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class ImportHook:
    def __init__(self, name: str, adjust: Callable[[Any], None]) -> None:
        self.name = name
        self.adjust = adjust

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adjust(module: ModuleType) -> None:
            execute(module)
            self.adjust(module)

        # A file's loader is made for that file alone.
        spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec


def after_import(name: str, adjust: Callable[[Any], None]) -> None:
    """Calls `adjust` with the module, now if it has been imported already. A module can have only one hook."""
    if name in sys.modules:
        adjust(sys.modules[name])
    else:
        sys.meta_path.insert(0, ImportHook(name, adjust))
