"""Lists and calls tools with the official Python client, in both eras, over HTTP and over stdio."""

import asyncio
import json
import os
import sys

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client


async def main():
    stdio = StdioServerParameters(command=sys.argv[1], args=["mcp", "serve"], env=dict(os.environ))
    url = f"{os.environ['TOOLBUS_URL']}/mcp"
    headers = {"authorization": f"Bearer {os.environ['TOOLBUS_KEY']}"}
    async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
        for mode in ["legacy", "auto"]:
            for transport in [streamable_http_client(url, http_client=http), stdio_client(stdio)]:
                async with Client(transport, mode=mode) as client:
                    names = [tool.name for tool in (await client.list_tools()).tools]
                    echoed, failed = await client.call_tool("echo", {"a": 1}), await client.call_tool("failing", {})
                    print(json.dumps([client.protocol_version, names, echoed.structured_content, failed.is_error]))


asyncio.run(main())
