"""Checks the Python clients against a running stack: python sdk_checks.py CHECK. A failed check raises."""

import asyncio
import datetime
import json
import os
import random
import sys
import tempfile
import warnings
from decimal import Decimal
from pathlib import Path

import pytest
from toolbus import AsyncClient, CallTimeout, Client, ResultWarning, ToolError, _json
from toolbus.bus import Bus

NUMBERS = {"id": 2**70 + 1, "price": Decimal("0.1234567890123456789012"), "huge": Decimal("1e400"), "half": 0.5}
LARGE = "x" * 5_000_000


def failure(action):
    with pytest.raises(ToolError) as raised:
        action()
    return raised.value


def values_and_errors():
    client = Client()
    echoed = client.call("echo", {**NUMBERS, "day": datetime.date(2026, 5, 1), "set": {2, 1}})
    assert echoed == {**NUMBERS, "day": "2026-05-01", "set": [1, 2]}
    assert isinstance(echoed["half"], float)
    assert client.call("echo", {"text": LARGE}) == {"text": LARGE}
    with pytest.raises(ValueError, match="nan"):
        client.call("echo", {"a": float("nan")})
    with pytest.raises(TypeError, match="upload it"):
        client.call("echo", {"a": Path("sheet.csv")})
    with pytest.raises(TypeError, match="no option 'text'"):
        client.call("echo", text="a")

    refused = failure(lambda: client.call("search_tools", {"query": 1}, id="a/b c?"))
    assert (refused.code, refused.retryable, refused.invocation_id) == ("E3401", False, "a/b c?")
    assert refused.details["errors"][0]["pointer"] == "/query"
    assert failure(client.get("a/b c?").result).code == "E3401"
    assert failure(lambda: client.call("echo", {}, id="a/b c?")).code == "E3406"
    assert failure(lambda: client.start("ecko")).code == "E3001"
    assert failure(client.get("nobody's").result).code == "E3150"
    assert failure(lambda: Client(key="wrong").call("echo")).code == "E3201"
    assert failure(lambda: Client(url=os.environ["TOOLBUS_URL"] + "/wrong").call("echo")).code == "E3405"
    with pytest.warns(ResultWarning, match="masked"):
        assert client.call("masked", {"to": "zoe@example.com"}) == {"to": "[email]"}

    draw = random.Random(1)
    for _ in range(2000):
        digits = "".join(draw.choices("0123456789", k=draw.randint(1, 30)))
        text = f"{draw.choice(['', '-'])}{int(digits)}{draw.choice(['', f'.{digits[: draw.randint(1, 30)]}'])}"
        text += draw.choice(["", "", f"e{draw.randint(-400, 400)}"])
        assert Decimal(_json.dumps(_json.loads(text))) == Decimal(text), text


def later_files_and_approvals():
    client = Client()
    call = client.start("reporting", {"n": 1}, id="may")
    with pytest.raises(CallTimeout) as waited:
        call.result(timeout=0.05)
    assert (waited.value.invocation_id, waited.value.retryable) == ("may", False)
    seen = []
    for event in Client().get("may").events():
        seen.append(event.type)
        if event.type == "progress":
            assert (event.progress, event.message, call.status()) == (40, "busy", "running")
            assert call.cancel().status in ("cancelled", "running")
    assert seen == ["admitted", "started", "progress", "finished"]
    assert (failure(call.result).code, call.cancel().status) == ("E3110", "cancelled")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "notes.txt").write_text("quiet")
        notes = client.upload(Path(folder, "notes.txt"))
        for given in (notes, notes.uri):
            response = client.start("shout", {"file": given}).response()
            assert (response.result, client.download(response.artifacts[0].uri)) == ("txt", b"QUIET")
        client.download(response.artifacts[0], Path(folder, "loud.txt"))
        assert Path(folder, "loud.txt").read_text() == "QUIET"
    assert client.search("shout")[0]["tool_id"] == "shout"

    tokens = [client.mint_token(agent_did="clerk", tools=["refund"]) for _ in range(2)]
    clerk = Client(key=lambda: tokens[0]["token"])
    assert [tool["tool_id"] for tool in clerk.tools()] == ["refund"]
    approved, rejected = (clerk.start("refund", {"n": n}) for n in (1, 2))
    client.revoke_token(client.mint_token()["id"])
    tokens.pop(0)
    approver = Client(key=os.environ["APPROVER_KEY"])
    assert [each["invocation_id"] for each in approver.approvals()] == [approved.id, rejected.id]
    approver.approve(approved.id)
    approver.reject(rejected.id, "too much")
    assert approved.result() == {"n": 1}
    assert "too much" in str(failure(rejected.result))
    client.revoke_token(tokens[0]["id"])
    assert failure(approved.result).code == "E3201"


async def under_asyncio(client):
    results = await asyncio.gather(*(client.call("echo", {"n": n}) for n in range(50)))
    assert results == [{"n": n} for n in range(50)]
    call = await client.start("echo", NUMBERS)
    assert await call.result() == NUMBERS
    assert [event.type async for event in call.events()] == ["admitted", "started", "finished"]
    assert await client.download(await client.upload(b"\x00\xff")) == b"\x00\xff"

    # The stream begins at some time after this, so calls are made until it shows one.
    events = client.events()
    first = asyncio.ensure_future(anext(events))
    while not first.done():
        await client.call("echo")
    await events.aclose()
    await client.call("echo", id="after\u2028the first")
    resumed = Client().events(after=first.result()["position"])
    assert any(event["data"]["invocation_id"] == "after\u2028the first" for event in resumed)


def asyncio_in_two_loops():
    client = AsyncClient()
    asyncio.run(under_asyncio(client))
    assert asyncio.run(client.call("echo", {"a": 1})) == {"a": 1}


async def over_the_bus():
    async with Bus() as bus:
        events = await bus.events("acme")
        assert await bus.call("echo", NUMBERS) == NUMBERS
        assert await bus.call("echo", {"text": LARGE}) == {"text": LARGE}
        with pytest.raises(ToolError, match="E3001"):
            await bus.call("ecko")
        with pytest.raises(CallTimeout):
            await bus.call("reporting", id="slow", timeout=0.05)
        assert await bus.publish("reporting", id="slow") == "slow"
        await bus.cancel("slow")
        async for event in events:
            if event["type"] == "tool.execution.failed" and event["data"]["invocation_id"] == "slow":
                assert event["data"]["status"] == "cancelled"
                return
    raise AssertionError("the events ended")


async def through_a_fault():
    async with Bus() as bus:
        calls = [
            asyncio.to_thread(Client().call, "gated", {"by": "Client"}),
            AsyncClient().call("gated", {"by": "AsyncClient"}),
            bus.call("gated", {"by": "Bus"}),
        ]
        print(json.dumps(await asyncio.gather(*calls)))


warnings.simplefilter("error", ResultWarning)
if running := globals()[sys.argv[1]]():
    asyncio.run(running)
