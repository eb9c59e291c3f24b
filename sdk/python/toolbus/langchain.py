"""Gives toolbus's tools to a LangChain or LangGraph agent. It needs the extra `langchain`."""

import uuid
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import interrupt
from pydantic import BaseModel, PrivateAttr
from typing_extensions import Unpack

from ._agent import Adapter, AdapterOptions, Answer, CallAddress
from ._transport import BaseClient, Operation

__all__ = ["get_tools"]

Runtime = ToolRuntime[Any, Any]


def get_tools(client: BaseClient | None = None, **options: Unpack[AdapterOptions]) -> list[BaseTool]:
    """Lists the tools that a client's key may call, as in `create_agent(model, get_tools())`.

    A call that needs approval interrupts the graph, with a value that has its `approval_id`.
    """
    adapter = Adapter(client, options)
    tools: list[BaseTool] = []
    for listed in adapter.transport.run(adapter.list_tools()):
        # LangChain reads `properties` without checking that a schema has any.
        schema = {"properties": {}, **listed["parameters"]}
        tool = _Tool(name=listed["name"], description=listed["description"], args_schema=schema)
        tool._adapter = adapter
        tools.append(tool)
    return tools


class _Injected(BaseModel, arbitrary_types_allowed=True):
    """What LangGraph adds to the model's arguments. No tool is likely to have a parameter of this name."""

    toolbus_runtime: Runtime


class _Tool(BaseTool):
    _adapter: Adapter = PrivateAttr()

    def get_input_schema(self, config: Any = None) -> type[BaseModel]:
        return _Injected

    def _run(self, /, toolbus_runtime: Runtime | None = None, **arguments: Any) -> Any:
        return self._adapter.transport.run(self._call(toolbus_runtime, arguments))

    async def _arun(self, /, toolbus_runtime: Runtime | None = None, **arguments: Any) -> Any:
        return await self._adapter.transport.run_async(self._call(toolbus_runtime, arguments))

    def _call(self, runtime: Runtime | None, arguments: dict[str, Any]) -> Operation[Any]:
        call_id = runtime.tool_call_id if runtime else None
        if runtime is None or call_id is None:
            # Outside a graph there is no conversation, and nothing to pause or resume.
            address = CallAddress(str(uuid.uuid4()), None)
            return _content_of((yield from self._adapter.run(address, self.name, arguments, may_pause=False)))
        address = CallAddress(call_id, _place_of(runtime, call_id))
        while (answer := (yield from self._adapter.run(address, self.name, arguments, may_pause=True))).approval_id:
            # Any resume only makes the call look again, so one that comes too early interrupts once more.
            ids = {"approval_id": answer.approval_id, "invocation_id": answer.invocation_id}
            interrupt({**ids, "tool": self.name, "arguments": arguments})
        return ToolMessage(
            _content_of(answer),
            tool_call_id=call_id,
            name=self.name,
            status="error" if answer.is_error else "success",
            artifact=answer.record,
        )


def _place_of(runtime: Runtime, call_id: str) -> list[object]:
    """A reply's id is its place. A graph that keeps its messages elsewhere has the id of the step instead."""
    state = runtime.state
    messages = state.get("messages", []) if isinstance(state, Mapping) else getattr(state, "messages", state)
    step = runtime.execution_info
    thread_id = runtime.config.get("configurable", {}).get("thread_id")
    for message in reversed(messages if isinstance(messages, list) else []):
        if isinstance(message, AIMessage) and any(call["id"] == call_id for call in message.tool_calls):
            if message.id:
                return [thread_id and str(thread_id), message.id]
            break
    return [thread_id and str(thread_id), step.task_id if step else str(uuid.uuid4())]


def _content_of(answer: Answer) -> str | list[str | dict[Any, Any]]:
    if answer.text is not None:
        return answer.text
    return [
        part if part["type"] == "text" else {"type": "image", "base64": part["data"], "mime_type": part["media_type"]}
        for part in answer.content
    ]
