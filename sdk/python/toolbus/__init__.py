"""Write toolbus tools as ordinary Python functions, and call tools from your programs.

A worker gives its own copy of this package to every `python` tool. So the names that tools use import only the
standard library, and the clients are imported when they are first used.
"""

from typing import TYPE_CHECKING

from ._context import Context
from ._errors import CallTimeout, ResultWarning, ToolError
from ._files import File, Image
from ._tool import tool

if TYPE_CHECKING:
    from ._async_client import AsyncCall, AsyncClient
    from ._client import Call, Client
    from ._models import Artifact, Event, Response
else:

    def __getattr__(name: str) -> object:
        import importlib

        modules = {
            "_async_client": ["AsyncCall", "AsyncClient"],
            "_client": ["Call", "Client"],
            "_models": ["Artifact", "Event", "Response"],
        }
        for module, names in modules.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Artifact",
    "AsyncCall",
    "AsyncClient",
    "Call",
    "CallTimeout",
    "Client",
    "Context",
    "Event",
    "File",
    "Image",
    "Response",
    "ResultWarning",
    "ToolError",
    "tool",
]
