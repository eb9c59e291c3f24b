"""An agent of the OpenAI Agents SDK with every tool of a key: python openai_agents_agent.py MODEL QUESTION.

It needs toolbus's extra `openai-agents`.
"""

import asyncio
import sys

from agents import Agent, Runner
from toolbus.openai_agents import approval_ids, get_tools

agent = Agent(name="Assistant", model=sys.argv[1], tools=get_tools())


async def main() -> None:
    run = await Runner.run(agent, sys.argv[2])
    while run.interruptions:
        for approval_id in (await approval_ids(run)).values():
            print(f"waiting for approval of {approval_id}", file=sys.stderr)
        # A service would store `state.to_string()` here, and resume in any process.
        state = run.to_state()
        # This lets only the run go on. Each resumed call waits for its approver in toolbus.
        for interruption in run.interruptions:
            state.approve(interruption)
        run = await Runner.run(agent, state)
    print(run.final_output)


asyncio.run(main())
