"""Waits, so that timeouts, cancellation and concurrency can be tried."""

import json
import sys
import time


def main() -> None:
    seconds: float = json.load(sys.stdin.buffer)["seconds"]
    time.sleep(seconds)
    json.dump({"slept_seconds": seconds}, sys.stdout)


if __name__ == "__main__":
    main()
