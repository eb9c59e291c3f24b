"""A Pydantic AI agent with every tool of a key: python pydantic_ai_agent.py PROVIDER:MODEL QUESTION.

It needs toolbus's extra `pydantic-ai`, and the provider's, such as `pydantic-ai-slim[openai]`.
"""

import sys

from pydantic_ai import Agent, DeferredToolRequests
from toolbus import Client
from toolbus.pydantic_ai import Toolset

agent = Agent(sys.argv[1], toolsets=[Toolset()], output_type=[str, DeferredToolRequests])

run = agent.run_sync(sys.argv[2])
while isinstance(waiting := run.output, DeferredToolRequests):
    # A service would store `run.all_messages()` here, and resume in any process.
    for call in waiting.metadata.values():
        print(f"waiting for approval of {call['approval_id']}", file=sys.stderr)
        Client().get(call["approval_id"]).response()
    resume = waiting.build_results(approve_all=True)
    run = agent.run_sync(message_history=run.all_messages(), deferred_tool_results=resume)
print(run.output)
