"""A loop over Gemini's generateContent: python gemini_loop.py MODEL QUESTION. It needs `google-genai` and `httpx`."""

import os
import sys
from typing import Any

import httpx
from google import genai

toolbus = httpx.Client(
    base_url=os.environ["TOOLBUS_URL"], headers={"Authorization": f"Bearer {os.environ['TOOLBUS_KEY']}"}, timeout=60
)
tools = toolbus.get("/v1/tools", params={"format": "gemini"}).raise_for_status().json()["items"]
config: Any = {"tools": [{"function_declarations": tools}]}
contents: list[Any] = [{"role": "user", "parts": [{"text": sys.argv[2]}]}]
gemini = genai.Client()

while True:
    reply = gemini.models.generate_content(model=sys.argv[1], contents=contents, config=config)
    if not reply.candidates or not reply.function_calls:
        break
    contents.append(reply.candidates[0].content)
    # 202 means that a call still runs or waits for approval. Sending the reply again runs nothing twice.
    while (ran := toolbus.post("/v1/tool-calls", content=reply.model_dump_json())).status_code == 202:
        pass
    contents += ran.raise_for_status().json()["messages"]

print(reply.text)
