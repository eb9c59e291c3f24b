"""Imports a tool, or all the tools of a project, once, and forks a child into each call's sandbox.

The other side of each message is in the sandbox runner's `warm` module.

A call pays for every page that the parent or its child writes after the fork. So both keep to functions written in C,
and leave `random` and `threading`, which have Python run at every fork, for the tool to import.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import io
import os
import resource
import select
import socket
import sys
from socket import SocketType
from typing import NoReturn

from .cold import IS_DURABLE, run_call
from .failures import log_traceback
from .function import ToolFunction, import_functions
from .import_watcher import ImportWatcher, instances
from .numbers import parse_parameters
from .results import encode
from .scratch import ScratchCopy, list_scratch

if IS_DURABLE:
    from . import durable

LIBC = ctypes.CDLL(None, use_errno=True)
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION = 0x20080522
ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(16 * ctypes.sizeof(ctypes.c_int))
NO_SIGNAL = int(socket.MSG_NOSIGNAL)
REFUSED = b'"refused"'
signal = importlib.import_module("_signal")
SET_CAPABILITIES, SYSCALL, SETNS = LIBC.capset, LIBC.syscall, LIBC.setns
NO_CAPABILITIES = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()


def main(handlers: list[str], properties: list[str] | None) -> None:
    # Every child is process 2 of its own namespace, and libraries tell a fork by a change of id.
    if os.fork():
        os.wait()
        return
    channel = SocketType(fileno=os.dup(3))
    os.dup2(0, 3)
    os.dup2(2, 1)
    resources_before = process_resources()
    scratch_before = list_scratch()
    if IS_DURABLE:
        durable.install()
    watcher = ImportWatcher()
    imported = watcher.watch(lambda: import_functions(handlers, properties))
    functions = {handler: ToolFunction(function, properties) for handler, function in imported.items()}
    watcher.capture()
    if IS_DURABLE and (early_use := durable.find_obstacle()):
        watcher.note(early_use)
    scratch = ScratchCopy(scratch_before)
    # OpenBLAS stops its threads for a fork, and starts them again when they are needed.
    trial = os.fork() or os._exit(0)
    os.waitpid(trial, 0)
    left = [what for what, found in process_resources().items() if found - resources_before[what]]
    if not scratch.is_complete:
        left.append("more scratch files than can be copied")
    obstacle = f"leaves {' and '.join(left)}" if left else watcher.obstacle
    channel.sendall(f"its import {obstacle}\n".encode() if obstacle else b"\n")
    if not obstacle:
        Parent(functions, watcher, scratch, channel).serve()
    os._exit(0)


def process_resources() -> dict[str, set[str]]:
    """Returns what a child would lose, or would share with its siblings."""
    with open("/proc/self/maps") as maps:
        shared = {line.split()[0] for line in maps if line.split()[1][1::2] == "ws"}
    return {
        "threads": set(os.listdir("/proc/self/task")),
        "processes": set(filter(str.isdigit, os.listdir("/proc"))),
        "open files": set(os.listdir("/proc/self/fd")),
        "shared memory": shared,
    }


class Parent:
    def __init__(
        self, functions: dict[str, ToolFunction], watcher: ImportWatcher, scratch: ScratchCopy, channel: SocketType
    ) -> None:
        self.functions = functions
        self.watcher = watcher
        self.scratch = scratch
        self.channel = channel
        self.children: dict[int, SocketType] = {}
        self.wakeup_reader, self.wakeup_writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(self.wakeup_writer, warn_on_full_buffer=False)
        self.original_sigchld_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        # Otherwise a collection in a child would copy every page of the import.
        gc.freeze()
        self.warm_up()
        gc.freeze()

    def serve(self) -> None:
        while True:
            ready = select.select([self.channel.fileno(), self.wakeup_reader], [], [])[0]
            if self.wakeup_reader in ready:
                os.read(self.wakeup_reader, 4096)
                self.reap()
            if self.channel.fileno() in ready:
                handed = receive(self.channel)
                if not handed:
                    return
                self.fork(handed[0], SocketType(fileno=handed[1]))

    def fork(self, pid_namespace: int, call: SocketType) -> None:
        try:
            enter(pid_namespace)
            child = os.fork()
        except OSError:
            answer(call, REFUSED)
            return
        if child == 0:
            self.child_main(call)
        self.children[child] = call

    def reap(self) -> None:
        while self.children:
            child, status, usage = os.wait4(-1, os.WNOHANG)
            if child == 0:
                return
            code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
            answer(self.children.pop(child), exit_message(code, usage))

    def child_main(self, call: SocketType) -> NoReturn:
        code = 1
        try:
            self.enter_sandbox(call)
            self.scratch.restore()
            own = os.getpid()
            code = self.run()
            # Sooner than the parent can, which must wait for this memory to be freed.
            if os.getpid() == own:
                usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
                answer(call, exit_message(code, *usages))
                os.sched_yield()  # Whoever reads that may be waiting for this core.
        except OSError:
            answer(call, REFUSED)
        finally:
            os._exit(code)

    def enter_sandbox(self, call: SocketType) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self.original_sigchld_handler)
        os.setsid()
        handed, folder = receive(call), os.getcwd()
        namespaces, rules, streams, cgroup = handed[:4], handed[4], handed[5:9], handed[9:]
        for file in cgroup:
            os.write(file, b"0")
        for namespace in namespaces:
            enter(namespace)
        os.chdir(folder)
        check(SET_CAPABILITIES(*NO_CAPABILITIES))
        check(SYSCALL(LANDLOCK_RESTRICT_SELF, rules, 0))
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.set_inheritable(call.fileno(), False)
        for inherited in (self.channel, *self.children.values()):
            inherited.close()
        for descriptor in (self.wakeup_reader, self.wakeup_writer, rules, *streams, *cgroup):
            os.close(descriptor)

    def run(self) -> int:
        """Ends as the interpreter would, but without taking the import apart."""
        # A durable run seeds its generators from the call's context instead.
        if not IS_DURABLE:
            self.watcher.restore()
        self.warm_up()
        code = run_call(self.functions.__getitem__)
        try:
            if join_threads := getattr(sys.modules.get("threading"), "_shutdown", None):
                join_threads()
        except Exception as error:  # noqa: BLE001
            log_traceback(type(error), error, error.__traceback__)
        atexit._run_exitfuncs()
        for file in reversed(instances(io.IOBase)):
            with contextlib.suppress(OSError, ValueError):
                file.close()
        return code

    def warm_up(self) -> None:
        """Goes through our part of a call, so that its pages are copied while the child waits."""
        with open(0, "rb", closefd=False), open(2, "wb", closefd=False):
            encode(parse_parameters(b'{"a":1}', is_converted=False)[0])
        bound = next(iter(self.functions.values())).signature.bind_partial()
        inspect.iscoroutine((bound.args, bound.kwargs))
        instances(io.IOBase)
        exit_message(0, resource.getrusage(resource.RUSAGE_SELF))


def receive(source: SocketType) -> list[int]:
    attached = source.recvmsg(1, ROOM_FOR_DESCRIPTORS)[1]
    return memoryview(attached[0][2]).cast("i").tolist() if attached else []


def exit_message(code: int, *usages: resource.struct_rusage) -> bytes:
    cpu_micros = int(sum(usage.ru_utime + usage.ru_stime for usage in usages) * 1e6)
    memory_bytes = max(usage.ru_maxrss for usage in usages) * 1024
    return b'{"ended":{"code":%d,"cpu_micros":%d,"memory_bytes":%d}}' % (code, cpu_micros, memory_bytes)


def answer(call: SocketType, message: bytes) -> None:
    """Only the first answer to a call is heard, be it the child's or the parent's."""
    try:
        call.sendall(message, NO_SIGNAL)
        call.shutdown(socket.SHUT_WR)
    except OSError:
        pass
    call.close()


def enter(namespace: int) -> None:
    failed = SETNS(namespace, 0)
    os.close(namespace)
    check(failed)


def check(failed: int) -> None:
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
