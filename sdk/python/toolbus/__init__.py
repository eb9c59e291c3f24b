"""Write toolbus tools as ordinary Python functions.

A worker gives its own copy of this package to every `python` tool, so the package imports only the standard library.
"""

from ._context import Context
from ._errors import ToolError
from ._files import File, Image
from ._tool import tool

__all__ = ["Context", "File", "Image", "ToolError", "tool"]
