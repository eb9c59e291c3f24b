"""A LangChain agent that follows a script. LangGraph saves its state in SQLite."""

import asyncio

from agent_script import OPTIONS, STATE, die_after, first_prompt, next_call, report
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command
from toolbus._json import loads
from toolbus.langchain import get_tools


def describe(message):
    images = [block["base64"] for block in message.content_blocks if block["type"] == "image"]
    return {"text": message.text, "images": images, "is_error": message.status == "error"}


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self.bind(names=[convert_to_openai_tool(tool)["function"]["name"] for tool in tools])

    def _generate(self, messages, *_, names, **__):
        call = next_call(
            messages[0].text, names, [describe(each) for each in messages if isinstance(each, ToolMessage)]
        )
        calls = [{"name": call[0], "args": loads(call[1]), "id": "call_0"}] if call else []
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if call else "done", tool_calls=calls))])


@wrap_tool_call
async def die_before_saving(request, handler):
    result = await handler(request)
    die_after(1 + sum(isinstance(message, ToolMessage) for message in request.state["messages"]))
    return result


async def main():
    is_new = not STATE.exists()
    thread = {"configurable": {"thread_id": "1"}}
    async with AsyncSqliteSaver.from_conn_string(str(STATE)) as saver:
        agent = create_agent(
            Model(messages=iter([])), get_tools(**OPTIONS), checkpointer=saver, middleware=[die_before_saving]
        )
        if is_new:
            start = {"messages": [{"role": "user", "content": first_prompt()}]}
        else:
            start = Command(resume=True) if (await agent.aget_state(thread)).interrupts else None
        state = await agent.ainvoke(start, thread, durability="sync")
    if "__interrupt__" in state:
        report(paused=state["__interrupt__"][0].value["approval_id"])
    else:
        report(final=state["messages"][-1].text)


asyncio.run(main())
