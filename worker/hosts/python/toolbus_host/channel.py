"""Writes a tool's requests to its worker and reads the answers, without changing a number in either."""

from __future__ import annotations

import io
import json
import os
from _thread import allocate_lock
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from toolbus import File
from toolbus._errors import MALFORMED

from .failures import HostError
from .numbers import LongNumber, parse_fraction
from .results import COLLECTIONS, ENCODER, check_keys, convert_known_type, encode, to_json_value

CHANNEL = 3
CALL_AND_MEMORY_REQUESTS = {"call", "calls", "memory"}
FILE_REFUSAL = (
    "a file or bytes cannot be sent to another tool or to memory, since a call's files are stored only when it ends: "
    "pass text, or an artifact's reference that another call has returned"
)
FORK_REFUSAL = "a forked process cannot call tools or use memory: use `gather` to make calls in parallel"

channel_lock = allocate_lock()
owning_process: int | None = None


def claim_channel() -> None:
    """Marks this process as the call's own. Those that it forks share the channel, and could take its answers."""
    global owning_process
    owning_process = os.getpid()


def ask_on_channel(message: dict[str, Any]) -> Any:
    if os.getpid() != owning_process and not CALL_AND_MEMORY_REQUESTS.isdisjoint(message):
        return {"ok": False, "code": MALFORMED, "error": FORK_REFUSAL}
    line = encode_request(message) + b"\n"
    with channel_lock:
        with open(CHANNEL, "wb", closefd=False) as channel:
            channel.write(line)
        with open(CHANNEL, "rb", closefd=False) as channel:
            answer = channel.readline()
    if not answer:
        raise HostError("the worker has closed the call's channel")
    return parse_answer(answer)


def encode_request(message: dict[str, Any]) -> bytes:
    if CALL_AND_MEMORY_REQUESTS.isdisjoint(message):
        return encode(message)
    try:
        return ENCODER.encode(message).encode(errors="backslashreplace")
    except (TypeError, ValueError):
        pass
    try:
        return write_value(message).encode(errors="backslashreplace")
    except HostError as error:
        raise TypeError(str(error).replace("the result holds", "the request holds", 1)) from None


def write_value(value: Any) -> str:
    """Writes a value as in a result, except that a Decimal is a number, a set is sorted, and a file is refused."""
    if isinstance(value, (File, bytes, bytearray, memoryview, io.BytesIO)):
        raise TypeError(FILE_REFUSAL)
    kinds = {kind.__name__ for kind in type(value).__mro__}
    if value is None or isinstance(value, (str, int, float, io.IOBase)) or kinds & {"NAType", "NaTType"}:
        return ENCODER.encode(to_json_value(value))
    if isinstance(value, Decimal):
        return str(value) if value.is_finite() else write_value(float(value))
    if isinstance(value, Mapping):
        fields = zip(check_keys(value), value.values())
        return "{" + ",".join(f"{ENCODER.encode(key)}:{write_value(item)}" for key, item in fields) + "}"
    if isinstance(value, (set, frozenset)):
        return "[" + ",".join(sorted(map(write_value, value))) + "]"
    if isinstance(value, COLLECTIONS):
        return "[" + ",".join(map(write_value, value)) + "]"
    if hasattr(value, "to_reference"):
        return write_value(value.to_reference())
    if hasattr(value, "model_dump"):
        return write_value(value.model_dump(by_alias=True))
    return write_value(convert_known_type(value, kinds))


def read_fraction(text: str) -> float | Decimal:
    number = parse_fraction(text)
    return Decimal(number) if isinstance(number, LongNumber) else number


ANSWER_DECODER = json.JSONDecoder(parse_float=read_fraction)


def parse_answer(line: bytes) -> Any:
    """A number that a float would change becomes a Decimal."""
    try:
        return ANSWER_DECODER.decode(line.decode())
    except ValueError:
        # Python refuses an integer of thousands of digits, which the clients' slower parser reads.
        from toolbus._json import loads

        return loads(line)
