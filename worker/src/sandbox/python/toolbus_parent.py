"""Imports a tool once, and forks a child into each call's sandbox.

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
import io
import os
import resource
import select
import socket
import sys
from socket import SocketType
from typing import Any, NoReturn

from toolbus_call import Tool, divert_stdout, show_error

LIBC = ctypes.CDLL(None, use_errno=True)
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION = 0x20080522
ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(16 * ctypes.sizeof(ctypes.c_int))
NO_SIGNAL = int(socket.MSG_NOSIGNAL)
REFUSED = b'"refused"'
signal = importlib.import_module("_signal")
SET_CAPABILITIES, SYSCALL, SETNS = LIBC.capset, LIBC.syscall, LIBC.setns
NO_CAPABILITIES = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()


def main(description: str) -> None:
    # Every child is process 2 of its own namespace, and libraries tell a fork by a change of id.
    if os.fork():
        os.wait()
        return
    channel = SocketType(fileno=os.dup(3))
    os.dup2(0, 3)
    os.dup2(2, 1)
    before = process_resources()
    tool = Tool(description)
    # OpenBLAS stops its threads for a fork, and starts them again when they are needed.
    trial = os.fork() or os._exit(0)
    os.waitpid(trial, 0)
    left = [what for what, found in process_resources().items() if found - before[what]]
    channel.sendall(f"its import leaves {' and '.join(left)}\n".encode() if left else b"\n")
    if not left:
        Parent(tool, channel).serve()
    os._exit(0)


def process_resources() -> dict[str, set[str]]:
    """Returns what a child would lose, or would share with its siblings."""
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
    def __init__(self, tool: Tool, channel: SocketType) -> None:
        self.tool, self.channel = tool, channel
        self.children: dict[int, SocketType] = {}
        self.generators = instances(imported("_random", "Random"))
        self.numpy_generators = instances(imported("numpy.random", "BitGenerator"))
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
        code = 0
        try:
            self.reseed()
            self.warm_up()
            self.tool.call(divert_stdout())
        except SystemExit as request:
            code = request.code if isinstance(request.code, int) else int(request.code is not None)
            if not isinstance(request.code, (int, type(None))):
                print(request.code, file=sys.stderr)
        except BaseException as error:  # noqa: BLE001
            show_error(type(error), error, error.__traceback__)
            code = 1
        try:
            if join_threads := getattr(sys.modules.get("threading"), "_shutdown", None):
                join_threads()
        except Exception as error:  # noqa: BLE001
            show_error(type(error), error, error.__traceback__)
        atexit._run_exitfuncs()
        for file in reversed(instances(io.IOBase)):
            with contextlib.suppress(OSError, ValueError):
                file.close()
        return code & 0xFF

    def warm_up(self) -> None:
        """Goes through our part of a call, so that its pages are copied while the child waits."""
        self.tool.warm_up()
        instances(io.IOBase)
        exit_message(0, resource.getrusage(resource.RUSAGE_SELF))

    def reseed(self) -> None:
        for generator in self.generators:
            generator.seed()
        for generator in self.numpy_generators:
            generator.state = type(generator)().state
        if "torch" in sys.modules:
            sys.modules["torch"].seed()
        if "ssl" in sys.modules:
            sys.modules["ssl"].RAND_add(os.urandom(32), 32)


def instances(kind: type | tuple[()]) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def imported(module: str, name: str) -> type | tuple[()]:
    """The empty tuple, which has no instances, stands for a class that nobody has imported."""
    return getattr(sys.modules.get(module), name, ())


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
