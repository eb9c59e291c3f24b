"""Gives toolbus's tools to a LangChain or LangGraph agent. It needs the extra `langchain`."""

import threading
import uuid
from collections import Counter
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import ExecutionInfo, get_runtime
from langgraph.types import interrupt
from pydantic import BaseModel, PrivateAttr
from typing_extensions import Unpack

from . import _json
from ._agent import Adapter, AdapterOptions, Answer, CallAddress
from ._transport import BaseClient, Operation

__all__ = ["get_tools"]

Runtime = ToolRuntime[Any, Any]

MAX_COUNTED_STEPS = 10_000
# The calls that each recent step has made, by the step's id, with the least recent first.
_counts: dict[str, tuple[ExecutionInfo, Counter[int]]] = {}
_counts_lock = threading.Lock()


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

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Passes the arguments as one value, so that none collides with a keyword of LangChain's."""
        _, arguments = super()._to_args_and_kwargs(tool_input, tool_call_id)
        runtime = arguments.pop("toolbus_runtime", None)
        return (arguments, tool_call_id, runtime), {}

    def _run(self, arguments: dict[str, Any], call_id: str | None, runtime: Runtime | None) -> Any:
        return self._adapter.transport.run(self._call(arguments, call_id, runtime))

    async def _arun(self, arguments: dict[str, Any], call_id: str | None, runtime: Runtime | None) -> Any:
        return await self._adapter.transport.run_async(self._call(arguments, call_id, runtime))

    def _call(self, arguments: dict[str, Any], call_id: str | None, runtime: Runtime | None) -> Operation[Any]:
        step = _current_step()
        if step is None:
            # Outside a graph there is no conversation, and nothing to pause or resume.
            address = CallAddress(str(uuid.uuid4()), None)
        elif runtime and call_id and (reply_id := _reply_id(runtime.state, call_id)):
            address = CallAddress(call_id, [step.thread_id, reply_id])
        else:
            address = CallAddress(call_id or "", [step.task_id, _count_call(step, [call_id, self.name, arguments])])
        while True:
            answer = yield from self._adapter.run(address, self.name, arguments, may_pause=step is not None)
            if not answer.approval_id:
                break
            # Any resume only makes the call look again, so one that comes too early interrupts once more.
            ids = {"approval_id": answer.approval_id, "invocation_id": answer.invocation_id}
            interrupt({**ids, "tool": self.name, "arguments": arguments})
        if call_id is None:
            return _content_of(answer)
        return ToolMessage(
            _content_of(answer),
            tool_call_id=call_id,
            name=self.name,
            status="error" if answer.is_error else "success",
            artifact=answer.record,
        )


def _current_step() -> ExecutionInfo | None:
    graph = get_runtime()
    return graph.execution_info if graph else None


def _reply_id(state: object, call_id: str) -> str | None:
    """A reply's id is its place. A node of the user's own, or a graph without `messages`, has only its step."""
    messages = state.get("messages", []) if isinstance(state, Mapping) else getattr(state, "messages", state)
    for message in reversed(messages if isinstance(messages, list) else []):
        if isinstance(message, AIMessage) and (uses := sum(call["id"] == call_id for call in message.tool_calls)):
            # Some providers give every call of a reply the same id, and only counting tells those apart.
            return message.id if uses == 1 else None
    return None


def _count_call(step: ExecutionInfo, call: object) -> int:
    """Numbers the equal calls of one step. A step that runs again is another object, and so counts from the start."""
    key = _json.dumps(call)
    with _counts_lock:
        counted_step, counts = _counts.pop(step.task_id, (None, Counter()))
        counts = counts if counted_step is step else Counter()
        counts[hash(key)] += 1
        _counts[step.task_id] = (step, counts)
        if len(_counts) > MAX_COUNTED_STEPS:
            del _counts[next(iter(_counts))]
        return counts[hash(key)]


def _content_of(answer: Answer) -> str | list[str | dict[Any, Any]]:
    if answer.text is not None:
        return answer.text
    return [
        part if part["type"] == "text" else {"type": "image", "base64": part["data"], "mime_type": part["media_type"]}
        for part in answer.content
    ]
