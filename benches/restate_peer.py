"""Restate's rate, and its time for one call, for a handler that posts to nginx.

Run it as `restate_peer.py FOLDER`, where FOLDER has Restate's `node_modules`, in a network namespace of its own:
the server would otherwise listen on every address.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from harness import START_TIMEOUT_SECONDS, measure_http, nginx, running, wait_for_port

INGRESS_PORT = 8080
ADMIN_PORT = 9070
SERVICE_PORT = 9080


def register_service() -> None:
    body = json.dumps({"uri": f"http://127.0.0.1:{SERVICE_PORT}"}).encode()
    url = f"http://127.0.0.1:{ADMIN_PORT}/deployments"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while True:
        try:
            opener.open(request).close()
            return
        except urllib.error.URLError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def measure(packages: Path, folder: Path) -> tuple[float, float]:
    # Node looks for the SDK beside the file that imports it.
    service = shutil.copy(Path(__file__).with_name("restate_service.mjs"), packages)
    # The package's own command is a wrapper, which would not pass a signal on to the server.
    (server,) = packages.glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    env = {**os.environ, "RESTATE_LOGGING": "ERROR", "RESTATE_LOG_FILTER": "error", "DO_NOT_TRACK": "true"}
    with (
        nginx(folder) as url,
        running(["node", str(service), url, str(SERVICE_PORT)], folder / "service.log", env),
        running([str(server)], folder / "server.log", env),
    ):
        wait_for_port(SERVICE_PORT)
        register_service()
        wait_for_port(INGRESS_PORT)
        return measure_http(f"http://127.0.0.1:{INGRESS_PORT}/bench/post", {"n": 1}, [], folder)


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(measure(Path(sys.argv[1]), Path(name))))
