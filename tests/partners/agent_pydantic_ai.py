"""A Pydantic AI agent that follows a script. It saves its history after each reply of the model."""

import asyncio
import base64

from agent_script import DENIES, JOB, OPTIONS, STATE, first_prompt, next_call, report
from pydantic_ai import Agent, BinaryContent, DeferredToolRequests, DeferredToolResults
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from toolbus.pydantic_ai import Toolset

PAUSED = STATE.with_name("paused")


def describe(part):
    items = part.content if isinstance(part.content, list) else [part.content]
    return {
        "text": "\n".join(item for item in items if isinstance(item, str)),
        "images": [base64.b64encode(item.data).decode() for item in items if isinstance(item, BinaryContent)],
        "is_error": part.outcome != "success",
    }


def model(messages, info):
    results = [describe(part) for each in messages for part in each.parts if isinstance(part, ToolReturnPart)]
    call = next_call(messages[0].parts[-1].content, [tool.name for tool in info.function_tools], results)
    return ModelResponse([ToolCallPart(*call, tool_call_id="call_0") if call else TextPart("done")])


agent = Agent(FunctionModel(model), toolsets=[Toolset(**OPTIONS)], output_type=[str, DeferredToolRequests])


async def main():
    history = ModelMessagesTypeAdapter.validate_json(STATE.read_bytes()) if STATE.exists() else None
    if history and JOB.get("rebuilds_history"):
        history = [type(message)(message.parts) for message in history]
    decisions = None
    if PAUSED.exists():
        decisions = DeferredToolResults(approvals={history[-1].tool_calls[0].tool_call_id: not DENIES})
    async with agent.iter(
        None if history else first_prompt(), message_history=history, deferred_tool_results=decisions
    ) as run:
        async for node in run:
            if Agent.is_call_tools_node(node) and len(run.all_messages()) > len(history or []):
                STATE.write_bytes(run.all_messages_json())
                PAUSED.unlink(missing_ok=True)
    if isinstance(run.result.output, DeferredToolRequests):
        PAUSED.touch()
        (call,) = run.result.output.metadata.values()
        report(paused=call["approval_id"])
    else:
        report(final=run.result.output)


asyncio.run(main())
