"""Imports a tool once, and forks a child into each call's sandbox.

The other side of each message is in the sandbox runner's `warm` module.
"""

from __future__ import annotations

import array
import atexit
import contextlib
import ctypes
import gc
import io
import json
import os
import random
import select
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

from toolbus_call import Tool, divert_stdout, show_error

LIBC = ctypes.CDLL(None, use_errno=True)
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION = 0x20080522
MOST_DESCRIPTORS = 16


def main(description: str) -> None:
    # Every child is process 2 of its own namespace, and libraries tell a fork by a change of id.
    if os.fork():
        os.wait()
        return
    channel = socket.socket(fileno=os.dup(3))
    os.dup2(0, 3)
    os.dup2(2, 1)
    before = belongings()
    tool = Tool(description)
    # OpenBLAS stops its threads for a fork, and starts them again when they are needed.
    trial = os.fork() or os._exit(0)
    os.waitpid(trial, 0)
    left = [what for what, found in belongings().items() if found - before[what]]
    channel.sendall(f"its import leaves {' and '.join(left)}\n".encode() if left else b"\n")
    if not left:
        Parent(tool, channel).serve()
    os._exit(0)


def belongings() -> dict[str, set[str]]:
    """What a child would lose, or would share with its siblings."""
    with open("/proc/self/maps") as maps:
        shared = {line.split()[0] for line in maps if line.split()[1][1::2] == "ws"}
    scratch = [os.environ["TMPDIR"], os.environ["TOOLBUS_OUT"], "/tmp", "/dev/shm"]
    return {
        "threads": set(os.listdir("/proc/self/task")),
        "processes": set(filter(str.isdigit, os.listdir("/proc"))),
        "open files": set(os.listdir("/proc/self/fd")),
        "shared memory": shared,
        "scratch files": {entry.path for folder in scratch for entry in os.scandir(folder)},
    }


class Parent:
    def __init__(self, tool: Tool, channel: socket.socket) -> None:
        self.tool, self.channel = tool, channel
        self.children: dict[int, socket.socket] = {}
        self.generators = [each for each in gc.get_objects() if is_generator(type(each))]
        self.alarm, self.bell = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(self.bell, warn_on_full_buffer=False)
        self.tools_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        # Otherwise a collection in a child would copy every page of the import.
        gc.freeze()

    def serve(self) -> None:
        while True:
            ready = select.select([self.channel.fileno(), self.alarm], [], [])[0]
            if self.alarm in ready:
                os.read(self.alarm, 4096)
                self.reap()
            if self.channel.fileno() in ready:
                handed = receive(self.channel)
                if not handed:
                    return
                self.fork(handed[0], socket.socket(fileno=handed[1]))

    def fork(self, pid_namespace: int, call: socket.socket) -> None:
        try:
            enter(pid_namespace)
            child = os.fork()
        except OSError:
            answer(call, "refused")
            return
        if child == 0:
            self.be_child(call)
        self.children[child] = call

    def reap(self) -> None:
        while self.children:
            child, status, usage = os.wait4(-1, os.WNOHANG)
            if child == 0:
                return
            code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
            cpu_micros = int((usage.ru_utime + usage.ru_stime) * 1e6)
            ended = {"code": code, "cpu_micros": cpu_micros, "memory_bytes": usage.ru_maxrss * 1024}
            answer(self.children.pop(child), {"ended": ended})

    def be_child(self, call: socket.socket) -> NoReturn:
        code = 1
        try:
            self.move_in(call)
            code = self.run()
        except OSError:
            answer(call, "refused")
        finally:
            os._exit(code)

    def move_in(self, call: socket.socket) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self.tools_handler)
        os.setsid()
        handed, folder = receive(call), os.getcwd()
        namespaces, rules, streams, cgroup = handed[:4], handed[4], handed[5:9], handed[9:]
        for file in cgroup:
            os.write(file, b"0")
        for namespace in namespaces:
            enter(namespace)
        os.chdir(folder)
        check(LIBC.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()))
        check(LIBC.syscall(LANDLOCK_RESTRICT_SELF, rules, 0))
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        for inherited in (call, self.channel, *self.children.values()):
            inherited.close()
        for descriptor in (self.alarm, self.bell, rules, *streams, *cgroup):
            os.close(descriptor)

    def run(self) -> int:
        """Ends as the interpreter would, but without taking the import apart."""
        code = 0
        try:
            self.reseed()
            self.tool.call(divert_stdout())
        except SystemExit as request:
            code = request.code if isinstance(request.code, int) else int(request.code is not None)
            if not isinstance(request.code, (int, type(None))):
                print(request.code, file=sys.stderr)
        except BaseException as error:  # noqa: BLE001
            show_error(type(error), error, error.__traceback__)
            code = 1
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()
        for file in reversed([each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]):
            with contextlib.suppress(OSError, ValueError):
                file.close()
        return code & 0xFF

    def reseed(self) -> None:
        for generator in self.generators:
            if isinstance(generator, random.Random):
                generator.seed()
            else:
                generator.state = type(generator)().state
        if "torch" in sys.modules:
            sys.modules["torch"].seed()
        if "ssl" in sys.modules:
            sys.modules["ssl"].RAND_add(os.urandom(32), 32)


def is_generator(kind: type) -> bool:
    numpy = sys.modules.get("numpy.random")
    return issubclass(kind, (random.Random, getattr(numpy, "BitGenerator", random.Random)))


def receive(source: socket.socket) -> list[int]:
    descriptors = array.array("i")
    for _, _, data in source.recvmsg(1, socket.CMSG_SPACE(MOST_DESCRIPTORS * descriptors.itemsize))[1]:
        descriptors.frombytes(data)
    return list(descriptors)


def answer(call: socket.socket, message: Any) -> None:
    """Only the first answer to a call is heard, be it the child's or the parent's."""
    with contextlib.suppress(OSError), call:
        call.sendall(json.dumps(message).encode())
        call.shutdown(socket.SHUT_WR)


def enter(namespace: int) -> None:
    failed = LIBC.setns(namespace, 0)
    os.close(namespace)
    check(failed)


def check(failed: int) -> None:
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
