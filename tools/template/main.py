"""Reads the parameters from stdin and writes the result to stdout. Logs go to stderr."""

import json
import sys


def main() -> None:
    parameters = json.load(sys.stdin)
    json.dump({"greeting": f"Hello, {parameters['name']}!"}, sys.stdout)


if __name__ == "__main__":
    main()
