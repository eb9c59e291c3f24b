"""Fails if the modules of a crate import each other in a circle.

A module and its own descendants may import each other, since together they are one unit. Any other
circle means that something shared is in the wrong place. A re-export does not hide a circle: an
import counts as one of the module that defines the item. Inline unit tests are not checked.

This reads source text as rustfmt leaves it, and does not expand macros. Run it from the root of the
repository.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# A path from the root of a crate, such as ("postgres", "claims"). The root itself is ().
RustPath = tuple[str, ...]
# For each module, the other modules that it imports from, and the items that it takes from each.
Graph = dict[RustPath, dict[RustPath, set[str]]]

INLINE_TESTS = "#[cfg(test)]\nmod tests {"
COMMENT = re.compile(r"//.*")
USE_DECLARATION = re.compile(r"^ *(?:pub(?:\([^)]*\))? )?use ([\w:{}\s,*]+);", re.MULTILINE)
USE_TOKEN = re.compile(r"\w+(?:\s+as\s+\w+)?|[{},*]")
QUALIFIED_PATH = re.compile(r"(?<![\w:])[a-z_]\w*(?:::\w+)+")


@dataclass
class Module:
    file: Path
    # The crate's own items and modules that `use` declarations name, by their local name.
    imports: dict[str, RustPath] = field(default_factory=dict)
    # Every path into the crate, whether in a `use` declaration or written out in the code.
    references: list[RustPath] = field(default_factory=list)


Crate = dict[RustPath, Module]


def main() -> int:
    circles = 0
    for root in crate_roots():
        crate = read_crate(root)
        graph = import_graph(crate)
        for circle in find_circles(graph):
            print_circle(circle, graph, crate)
            circles += 1
    return 1 if circles else 0


def crate_roots() -> Iterator[Path]:
    """Yields the source folder of each package, and of each integration test that has modules."""
    for manifest in [Path("Cargo.toml"), *sorted(Path().glob("*/Cargo.toml"))]:
        yield manifest.parent / "src"
        for test in sorted(manifest.parent.glob("tests/*/main.rs")):
            yield test.parent


def read_crate(root: Path) -> Crate:
    crate = {module_path(file.relative_to(root)): Module(file) for file in sorted(root.rglob("*.rs"))}
    for path in crate:
        read_references(path, crate)
    return crate


def module_path(file: Path) -> RustPath:
    parts = file.with_suffix("").parts
    is_folder_root = parts[-1] == "mod" or parts in {("lib",), ("main",)}
    return parts[:-1] if is_folder_root else parts


def read_references(path: RustPath, crate: Crate) -> None:
    """Fills in the imports and references of the module at `path`."""
    module = crate[path]
    source = module.file.read_text(encoding="utf-8").partition(INLINE_TESTS)[0]
    source = COMMENT.sub("", source)

    for tree in USE_DECLARATION.findall(source):
        for name, used in expand_use_tree(tree):
            target = resolve(used, path, crate)
            if target is None:
                continue
            module.imports[name] = target
            # Importing a module is no dependency by itself. Each item that is used through it is.
            if target not in crate:
                module.references.append(target)

    for text in QUALIFIED_PATH.findall(USE_DECLARATION.sub("", source)):
        used = tuple(text.split("::"))
        target = resolve(used, path, crate)
        if target is not None:
            module.references.append(target)
        elif used[0] in module.imports:
            module.references.append(module.imports[used[0]] + used[1:])


def expand_use_tree(tree: str) -> Iterator[tuple[str, RustPath]]:
    """Yields each local name with its path: `a::{b, c as d}` gives b as a::b, and d as a::c."""
    prefixes: list[RustPath] = [()]
    path: RustPath = ()
    name = ""
    for token in [*USE_TOKEN.findall(tree), ","]:
        if token == "{":
            prefixes.append(path)
            name = ""
        elif token in {",", "}"}:
            if name:
                yield name, path
            if token == "}":
                prefixes.pop()
            path = prefixes[-1]
            name = ""
        else:
            segment, *alias = token.split()
            if segment != "self" or not path:
                path += (segment,)
            name = alias[-1] if alias else path[-1]


def resolve(used: RustPath, module: RustPath, crate: Crate) -> RustPath | None:
    """Makes a path that is written in `module` absolute. Returns None if it leads out of the crate."""
    if used[0] == "crate":
        return used[1:]
    if used[0] == "self":
        return module + used[1:]
    if used[0] == "super":
        levels = used.count("super")
        return module[:-levels] + used[levels:]
    if module + used[:1] in crate:
        return module + used
    return None


def defining_module(item: RustPath, crate: Crate) -> RustPath:
    """Returns the module that defines `item`, following re-exports."""
    followed: set[RustPath] = set()
    while True:
        module = item
        while module not in crate:
            module = module[:-1]
        rest = item[len(module) :]
        if not rest or rest[0] not in crate[module].imports or module + rest[:1] in followed:
            return module
        followed.add(module + rest[:1])
        item = crate[module].imports[rest[0]] + rest[1:]


def import_graph(crate: Crate) -> Graph:
    graph: Graph = {path: {} for path in crate}
    for path, module in crate.items():
        for item in module.references:
            target = defining_module(item, crate)
            if not contains(path, target) and not contains(target, path):
                graph[path].setdefault(target, set()).add(item[-1])
    return graph


def contains(ancestor: RustPath, module: RustPath) -> bool:
    return module[: len(ancestor)] == ancestor


def find_circles(graph: Graph) -> set[frozenset[RustPath]]:
    """Returns each largest set of modules that can all reach one another."""
    reachable = {module: reachable_from(module, graph) for module in graph}
    return {
        frozenset(other for other in reachable[module] if module in reachable[other])
        for module in graph
        if module in reachable[module]
    }


def reachable_from(start: RustPath, graph: Graph) -> set[RustPath]:
    reached: set[RustPath] = set()
    pending = [start]
    while pending:
        found = graph[pending.pop()].keys() - reached
        reached |= found
        pending.extend(found)
    return reached


def print_circle(circle: frozenset[RustPath], graph: Graph, crate: Crate) -> None:
    print("error: these modules import each other in a circle:")
    for module in sorted(circle):
        for target in sorted(graph[module].keys() & circle):
            items = ", ".join(sorted(graph[module][target]))
            print(f"  {crate[module].file} uses {items} from {crate[target].file}")


if __name__ == "__main__":
    sys.exit(main())
