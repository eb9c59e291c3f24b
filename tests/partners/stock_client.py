"""The official Python client, driven by lines of JSON: python stock_client.py legacy|auto.

A line is `{"list": true}`, `{"read": URI}`, or `{"name", "arguments", "_meta"?, "progress"?}`. Each gets its result.
"""

import asyncio
import json
import os
import sys

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


async def ignore_progress(*_):
    pass


async def main():
    headers = {"authorization": f"Bearer {os.environ['TOOLBUS_KEY']}"}
    async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
        transport = streamable_http_client(f"{os.environ['TOOLBUS_URL']}/mcp", http_client=http)
        async with Client(transport, mode=sys.argv[1]) as client:
            await client.list_tools()
            while line := await asyncio.to_thread(sys.stdin.readline):
                order = json.loads(line)
                if "list" in order:
                    result = await client.list_tools()
                elif "read" in order:
                    result = await client.read_resource(order["read"])
                else:
                    progress = ignore_progress if order.get("progress") else None
                    result = await client.call_tool(
                        order["name"], order["arguments"], progress_callback=progress, meta=order.get("_meta")
                    )
                print(result.model_dump_json(by_alias=True, exclude_none=True), flush=True)


asyncio.run(main())
