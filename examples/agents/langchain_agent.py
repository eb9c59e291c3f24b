"""A LangChain agent with every tool of a key: python langchain_agent.py PROVIDER:MODEL QUESTION.

It needs toolbus's extra `langchain`, and the provider's package, such as `langchain-openai`.
"""

import sys

from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from toolbus import Client
from toolbus.langchain import get_tools

# With a checkpointer that uses a database, any process can resume the thread.
agent = create_agent(sys.argv[1], get_tools(), checkpointer=InMemorySaver())
thread: RunnableConfig = {"configurable": {"thread_id": "example"}}

state = agent.invoke({"messages": [{"role": "user", "content": sys.argv[2]}]}, thread, durability="sync")
while waiting := state.get("__interrupt__"):
    for call in waiting:
        print(f"waiting for approval of {call.value['approval_id']}", file=sys.stderr)
        Client().get(call.value["approval_id"]).response()
    state = agent.invoke(Command(resume={call.id: True for call in waiting}), thread, durability="sync")
print(state["messages"][-1].text)
