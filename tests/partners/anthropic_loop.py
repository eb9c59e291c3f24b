"""A loop over Anthropic's Messages: python anthropic_loop.py MODEL QUESTION. It needs `anthropic` and `httpx`."""

import os
import sys
from typing import Any

import httpx
from anthropic import Anthropic

toolbus = httpx.Client(
    base_url=os.environ["TOOLBUS_URL"], headers={"Authorization": f"Bearer {os.environ['TOOLBUS_KEY']}"}, timeout=60
)
tools = toolbus.get("/v1/tools", params={"format": "anthropic"}).raise_for_status().json()["items"]
messages: list[Any] = [{"role": "user", "content": sys.argv[2]}]

while True:
    reply = Anthropic().messages.create(model=sys.argv[1], max_tokens=1024, messages=messages, tools=tools)
    messages.append({"role": "assistant", "content": reply.content})
    if not any(block.type == "tool_use" for block in reply.content):
        break
    # 202 means that a call still runs or waits for approval. Sending the reply again runs nothing twice.
    while (ran := toolbus.post("/v1/tool-calls", content=reply.to_json())).status_code == 202:
        pass
    messages += ran.raise_for_status().json()["messages"]

print("".join(block.text for block in reply.content if block.type == "text"))
