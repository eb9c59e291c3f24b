"""What the comparisons share: child processes, the nginx that every system posts to, and load from wrk."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

START_TIMEOUT_SECONDS = 60
WARM_UP_SECONDS = 5
LOAD_SECONDS = 6
ALONE_SECONDS = 2
CONNECTIONS = 256

NGINX_CONFIG = """
daemon off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    keepalive_requests 1000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port};
        default_type application/json;
        return 200 '{{"ok":true}}';
    }}
}}
"""
# Every answer must hold what nginx returned, so a failure or a call that is only accepted is never counted.
WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = [[{body}]]
wrong = 0
local threads = {{}}
function setup(thread) table.insert(threads, thread) end
function response(status, headers, body)
    if status ~= 200 or not body:find('"ok":true', 1, true) then wrong = wrong + 1 end
end
function done(summary, latency)
    local errors = summary.errors
    local failed = threads[1]:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout
    print(string.format("[%f, %f, %d]", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, failed))
end
"""


@contextlib.contextmanager
def running(command: list[str], log: Path, env: Mapping[str, str] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent, env=env)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def wait_for_port(port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


@contextlib.contextmanager
def nginx(folder: Path) -> Iterator[str]:
    """Starts an nginx that answers any request with a small JSON object, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX_CONFIG.format(port=port))
    with running(["nginx", "-p", str(folder), "-e", "stderr", "-c", "nginx.conf"], folder / "nginx.log"):
        wait_for_port(port)
        yield f"http://127.0.0.1:{port}/"


def measure_http(url: str, body: object, headers: list[str], folder: Path) -> tuple[float, float]:
    """Gives the calls a second over many connections, and the median milliseconds of a call alone."""
    script = folder / "post.lua"
    script.write_text(WRK_SCRIPT.format(body=json.dumps(body)))

    def load(connections: int, seconds: int) -> tuple[float, float]:
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", str(script), url]
        for header in ["Content-Type: application/json", *headers]:
            command += ["-H", header]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        rate, median_ms, failed = json.loads(printed.splitlines()[-1])
        if failed:
            raise RuntimeError(f"{failed} calls to {url} failed")
        # The calls that wrk has abandoned must not run into the next measurement.
        time.sleep(0.5)
        return rate, median_ms

    load(CONNECTIONS, WARM_UP_SECONDS)
    return load(CONNECTIONS, LOAD_SECONDS)[0], load(1, ALONE_SECONDS)[1]
