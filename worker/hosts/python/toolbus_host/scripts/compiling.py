"""Compiles a script, and accepts the top-level `await` and `return` that models write."""

from __future__ import annotations

import ast
import io
import linecache
from types import CodeType


def compile_script(code: str, file_name: str, result_name: str, keeps_last_expression: bool) -> CodeType:
    """The compiled code assigns the value of a final `return` to the variable `result_name`."""
    lines = io.StringIO(code, newline=None).readlines()
    linecache.cache[file_name] = (len(code), None, lines, file_name)
    module = ast.parse(code, file_name)
    if "await" in code:
        AwaitRemover().visit(module)
    last = module.body[-1] if module.body else None
    if keeps_last_expression and isinstance(last, ast.Expr):
        module.body[-1] = assignment(result_name, last.value, last)
    replace_final_returns(module.body, result_name)
    ast.fix_missing_locations(module)
    compiled: CodeType = compile(module, file_name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return compiled


class AwaitRemover(ast.NodeTransformer):
    """Turns `await tools.name()` into `tools.name()`, which would otherwise fail after the tool has acted."""

    def visit_Await(self, node: ast.Await) -> ast.AST:
        self.generic_visit(node)
        function = node.value.func if isinstance(node.value, ast.Call) else None
        owner = function.value if isinstance(function, ast.Attribute) else None
        return node.value if isinstance(owner, ast.Name) and owner.id == "tools" else node


def replace_final_returns(block: list[ast.stmt], result_name: str) -> None:
    """Replaces each `return` after which nothing more would run. Any other stays a syntax error."""
    last = block[-1] if block else None
    if isinstance(last, ast.Return):
        block[-1] = assignment(result_name, last.value, last) if last.value else ast.copy_location(ast.Pass(), last)
    elif isinstance(last, ast.If):
        replace_final_returns(last.body, result_name)
        replace_final_returns(last.orelse, result_name)
    elif isinstance(last, (ast.With, ast.AsyncWith)):
        replace_final_returns(last.body, result_name)
    elif isinstance(last, ast.Try):
        replace_final_returns(last.orelse or last.body, result_name)
        for handler in last.handlers:
            replace_final_returns(handler.body, result_name)


def assignment(name: str, value: ast.expr, place: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign(targets=[ast.Name(id=name, ctx=ast.Store())], value=value), place)
