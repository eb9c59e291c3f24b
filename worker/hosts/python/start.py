"""Starts the host of a `python` tool. The arguments are the module of `toolbus_host` to run, and its settings as JSON."""

import importlib
import json
import sys

if __name__ == "__main__":
    mode, settings = sys.argv[1:]
    del sys.argv[1:]
    importlib.import_module(f"toolbus_host.{mode}").main(**json.loads(settings))
