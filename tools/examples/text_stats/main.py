"""Counts the characters, words and lines of a text."""

import json
import sys


def main() -> None:
    text: str = json.load(sys.stdin.buffer)["text"]
    json.dump({"characters": len(text), "words": len(text.split()), "lines": len(text.splitlines())}, sys.stdout)


if __name__ == "__main__":
    main()
