"""Fails on purpose, so that errors, retries and fallbacks can be tried."""

import json
import sys


def main() -> int:
    parameters = json.load(sys.stdin.buffer)
    print(parameters.get("message", "failed on purpose"), file=sys.stderr)
    return int(parameters.get("exit_code", 1))


if __name__ == "__main__":
    sys.exit(main())
