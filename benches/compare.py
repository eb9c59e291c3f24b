"""Runs toolbus, Celery and Restate on the same work, in turn, and prints the median of each ratio.

Run it as `compare.py PATH_TO_TOOLBUS`. docs/performance.md says what it needs.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import measure_http, nginx, running

HERE = Path(__file__).resolve().parent
RESTATE_PACKAGES = ["@restatedev/restate-server@1.8.1", "@restatedev/restate-sdk@1.17.2"]
# The first start of `toolbus dev` downloads its services.
DEV_TIMEOUT_SECONDS = 600


@contextlib.contextmanager
def toolbus_dev(toolbus: str, folder: Path) -> Iterator[dict[str, str]]:
    """Starts `toolbus dev` with its defaults, and gives the environment that reaches it and its services."""
    saved = folder / "dev" / "env"
    with running([toolbus, "dev", "--dir", str(saved.parent)], folder / "dev.log") as process:
        deadline = time.monotonic() + DEV_TIMEOUT_SECONDS
        while not saved.exists():
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"toolbus dev did not start:\n{(folder / 'dev.log').read_text()}")
            time.sleep(0.2)
        printed = subprocess.check_output(["sh", "-c", 'set -a; . "$0"; env -0', str(saved)], text=True)
        yield dict(line.split("=", 1) for line in printed.split("\0") if line)


def measure_round(toolbus: str, env: dict[str, str], url: str, folder: Path) -> dict[str, tuple[float, float]]:
    """Gives, for each kind of work, the figure of toolbus and that of its peer, measured one after the other."""

    def bus_rate(*suite: str) -> float:
        printed = subprocess.check_output([toolbus, "--json", "bench", *suite, "--rounds", "1"], env=env)
        return float(json.loads(printed)["bus"]["calls_per_second"])

    def celery_rate(*task: str) -> float:
        return float(subprocess.check_output([sys.executable, "-B", str(HERE / "celery_peer.py"), *task], env=env))

    figures = {
        "POST over the bus, calls a second, against Celery": (
            bus_rate("api", "--post-to", url),
            celery_rate("post", url),
        ),
        "Python function, calls a second, against Celery": (bus_rate("resident"), celery_rate("echo")),
    }
    request = {"tool_id": "bench_post", "parameters": {"n": 1}}
    authorization = f"Authorization: Bearer {env['TOOLBUS_KEY']}"
    rate, alone_ms = measure_http(f"{env['TOOLBUS_URL']}/v1/executions", request, [authorization], folder)
    in_namespace = ["unshare", "--net"] + (["--map-current-user", "--keep-caps"] if os.geteuid() else [])
    restate = [*in_namespace, sys.executable, "-B", str(HERE / "restate_peer.py"), str(folder / "restate")]
    peer_rate, peer_alone_ms = json.loads(subprocess.check_output(restate))
    figures["POST over HTTP, calls a second, against Restate"] = (rate, peer_rate)
    figures["POST over HTTP, ms for a call alone, against Restate"] = (alone_ms, peer_alone_ms)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolbus", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rounds = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Run as root, `toolbus dev` starts its services as another user.
        folder.chmod(0o755)
        subprocess.run(["npm", "install", "--silent", "--prefix", str(folder / "restate"), *RESTATE_PACKAGES], check=True)
        with toolbus_dev(arguments.toolbus, folder) as env, nginx(folder) as url:
            for number in range(1, arguments.rounds + 1):
                rounds.append(measure_round(arguments.toolbus, env, url, folder))
                for work, (ours, theirs) in rounds[-1].items():
                    print(f"round {number}: {work}: {ours:.2f} and {theirs:.2f}", file=sys.stderr)
    print(f"{'':55}{'TOOLBUS':>10}{'PEER':>10}{'RATIO':>8}")
    for work in rounds[0]:
        pairs = [each[work] for each in rounds]
        ours, theirs = (statistics.median(side) for side in zip(*pairs))
        ratio = statistics.median(one / other for one, other in pairs)
        print(f"{work:55}{ours:10.1f}{theirs:10.1f}{ratio:8.2f}")


if __name__ == "__main__":
    main()
