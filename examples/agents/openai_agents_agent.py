"""An agent of the OpenAI Agents SDK with every tool of a key: python openai_agents_agent.py MODEL QUESTION.

It needs toolbus's extra `openai-agents`.
"""

import asyncio
import sys

from agents import Agent, Runner
from toolbus import AsyncClient
from toolbus.openai_agents import approval_ids, get_tools

agent = Agent(name="Assistant", model=sys.argv[1], tools=get_tools())


async def main() -> None:
    run = await Runner.run(agent, sys.argv[2])
    while waiting := await approval_ids(run):
        # A service would store `run.to_state().to_string()` here, and resume in any process.
        for approval_id in waiting.values():
            print(f"waiting for approval of {approval_id}", file=sys.stderr)
            await AsyncClient().get(approval_id).response()
        run = await Runner.run(agent, run.to_state())
    print(run.final_output)


asyncio.run(main())
