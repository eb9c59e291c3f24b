"""Celery's rate for a task, on the services that AMQP_URL and REDIS_URL name.

Two `solo` workers drain a backlog from a quorum queue, with late acknowledgements, events and results in Redis.
Publishing is not timed. Run it as `celery_peer.py echo`, or as `celery_peer.py post URL`.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

import urllib3
from celery import Celery
from kombu import Exchange, Queue
from redis import Redis

CALLS = 5_000
WORKERS = 2
TIMEOUT_SECONDS = 60
NAME = "celery-peer"

app = Celery(NAME, broker=os.environ["AMQP_URL"], backend=os.environ["REDIS_URL"])
app.conf.update(
    task_queues=[Queue(NAME, Exchange(NAME, "topic"), NAME, queue_arguments={"x-queue-type": "quorum"})],
    task_default_queue=NAME,
    task_acks_late=True,
    worker_prefetch_multiplier=256,
    worker_send_task_events=True,
    worker_enable_remote_control=False,
    result_expires=TIMEOUT_SECONDS,
    broker_transport_options={"confirm_publish": True},
)
connections = urllib3.PoolManager()


def echo(parameters: object) -> object:
    return parameters


def post(parameters: object, url: str) -> object:
    return connections.request("POST", url, json=parameters).json()


TASKS = {"echo": app.task(echo, name="echo"), "post": app.task(post, name="post")}


def until_done(redis: Redis, call: str) -> float:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not redis.exists(f"celery-task-meta-{call}"):
        if time.monotonic() > deadline:
            sys.exit("Celery did not finish in time")
        time.sleep(0.01)
    return time.monotonic()


def drain(task: str, arguments: list[str]) -> float:
    """Gives the rate over the middle four fifths of a backlog, which leaves out the workers' start."""
    redis = Redis.from_url(os.environ["REDIS_URL"])
    calls = [TASKS[task].delay({"n": number}, *arguments).id for number in range(CALLS)]
    command = [sys.executable, "-B", "-m", "celery", "-q", "-A", Path(__file__).stem, "worker", "--pool", "solo"]
    command += ["--loglevel", "error", "--without-gossip", "--without-mingle", "--hostname"]
    # Without this setting, a worker that runs as root prints a warning.
    env = {**os.environ, "PYTHONWARNINGS": "ignore"}
    workers = [
        subprocess.Popen([*command, f"w{number}"], cwd=Path(__file__).parent, env=env, stdout=subprocess.DEVNULL)
        for number in range(WORKERS)
    ]
    try:
        began = until_done(redis, calls[CALLS // 10])
        ended = until_done(redis, calls[CALLS * 9 // 10])
        for call in calls:
            until_done(redis, call)
        if any(app.AsyncResult(call).failed() for call in calls[::100]):
            sys.exit("Celery's tasks failed")
        return CALLS * 0.8 / (ended - began)
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()


if __name__ == "__main__":
    print(drain(sys.argv[1], sys.argv[2:]))
    with app.connection() as connection:
        connection.channel().queue_delete(NAME)
