"""A LangChain agent with every tool of a key: python langchain_agent.py PROVIDER:MODEL QUESTION.

It needs `langchain`, `langchain-mcp-adapters` and the provider's package, such as `langchain-openai`.
"""

import asyncio
import os
import sys

from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient


async def main() -> None:
    url, headers = f"{os.environ['TOOLBUS_URL']}/mcp", {"Authorization": f"Bearer {os.environ['TOOLBUS_KEY']}"}
    client = MultiServerMCPClient({"toolbus": {"transport": "streamable_http", "url": url, "headers": headers}})
    agent = create_agent(sys.argv[1], await client.get_tools())
    state = await agent.ainvoke({"messages": [{"role": "user", "content": sys.argv[2]}]})
    print(state["messages"][-1].text)


asyncio.run(main())
