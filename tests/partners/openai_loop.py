"""A loop over OpenAI's Chat Completions: python openai_loop.py MODEL QUESTION. It needs `openai` and `httpx`."""

import os
import sys
from typing import Any

import httpx
from openai import OpenAI

toolbus = httpx.Client(
    base_url=os.environ["TOOLBUS_URL"], headers={"Authorization": f"Bearer {os.environ['TOOLBUS_KEY']}"}, timeout=60
)
tools = toolbus.get("/v1/tools", params={"format": "openai"}).raise_for_status().json()["items"]
messages: list[Any] = [{"role": "user", "content": sys.argv[2]}]

while True:
    reply = OpenAI().chat.completions.create(model=sys.argv[1], messages=messages, tools=tools)
    messages.append(reply.choices[0].message)
    if not reply.choices[0].message.tool_calls:
        break
    # 202 means that a call still runs or waits for approval. Sending the reply again runs nothing twice.
    while (ran := toolbus.post("/v1/tool-calls", content=reply.to_json())).status_code == 202:
        pass
    messages += ran.raise_for_status().json()["messages"]

print(reply.choices[0].message.content)
