"""Makes a module of each name and source among the arguments, and runs the last."""

import sys

# The tool's files must not shadow what the host imports.
sys.path[:] = filter(None, sys.path)
tool, *modules = sys.argv[1:]
del sys.argv[1:]
for name, source in zip(modules[::2], modules[1::2]):
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), module.__dict__)  # noqa: S102
module.main(tool)
