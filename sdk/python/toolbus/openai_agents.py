"""Gives toolbus's tools to an agent of the OpenAI Agents SDK. It needs the extra `openai-agents`."""

from __future__ import annotations

import json
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from agents import FunctionTool, RunContextWrapper, RunResult, RunResultStreaming, Tool, ToolOutputImage, ToolOutputText
from agents.tool_context import ToolContext

from . import _json
from ._agent import Adapter, AdapterOptions, Answer, CallAddress
from ._transport import BaseClient

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["approval_ids", "get_tools"]

Context = RunContextWrapper[Any]
Conversation = str | Callable[[Any], str] | None

ROUNDED = "A number in the arguments had more digits than this framework passes on, so the tool got it rounded."


def get_tools(
    client: BaseClient | None = None,
    *,
    conversation: Conversation = None,
    checkpoint: bool = False,
    **options: Unpack[AdapterOptions],
) -> list[Tool]:
    """Lists the tools that a client's key may call, as in `Agent(name="Clerk", tools=get_tools())`.

    A call that needs approval interrupts the run. With `checkpoint` every call does, so that the run can be stored
    before the call acts. `conversation` is an id, or a function that reads one from the run's context. It tells apart
    two conversations in which the user has said exactly the same.
    """
    adapter = Adapter(client, options)
    # The SDK interrupts a run over arguments that are not JSON if their tool can pause, so only these tools can.
    may_wait = {tool["name"] for tool in adapter.transport.run(adapter.list_tools_that_may_wait())}
    toolset = _Toolset(adapter, conversation, checkpoint)
    for listed in adapter.transport.run(adapter.list_tools()):
        is_wrapper = listed["name"].rstrip("_") == "call_tool"
        may_pause = adapter.pauses and (listed["name"] in may_wait or is_wrapper and bool(may_wait))
        toolset.tools.append(_Tool(toolset, listed, may_pause))
    return [tool.function for tool in toolset.tools]


async def approval_ids(result: RunResult | RunResultStreaming) -> dict[str, str]:
    """Returns the id that an approver decides on for each of a run's interruptions, by the model's call id."""
    found = {}
    for item in result.interruptions:
        for tool in item.agent.tools:
            own = getattr(tool, "on_invoke_tool", None)
            if isinstance(own, _Tool) and own.name == item.tool_name and item.call_id:
                answer = await own.find_paused(result.context_wrapper, item.call_id, item.arguments or "")
                # An approver may have decided since the run stopped.
                if answer and answer.needed_approval and (approval_id := answer.approval_id or answer.invocation_id):
                    found[item.call_id] = approval_id
    return found


@dataclass
class _Toolset:
    adapter: Adapter
    conversation: Conversation
    checkpoint: bool
    tools: list[_Tool] = field(default_factory=list)

    async def withdraw_rejected_calls(self, context: Context) -> None:
        """Takes the calls of every tool together, since the run ends at the first error."""
        run = self.adapter.transport.run_async
        addresses = [address for tool in self.tools for address in tool.rejected_calls(context)]
        await run(self.adapter.withdraw(*[await run(self.adapter.find(address)) for address in addresses]))


class _Tool:
    def __init__(self, toolset: _Toolset, listed: dict[str, Any], may_pause: bool) -> None:
        self.name: str = listed["name"]
        self._toolset = toolset
        self._adapter = toolset.adapter
        self._run = toolset.adapter.transport.run_async
        self._may_pause = may_pause
        self.function = FunctionTool(
            name=self.name,
            description=listed["description"],
            params_json_schema=listed["parameters"],
            strict_json_schema=False,
            on_invoke_tool=self,
            needs_approval=self.needs_approval if may_pause or toolset.checkpoint else False,
            is_enabled=self.is_enabled,
        )

    async def needs_approval(self, context: Context, arguments: dict[str, Any], call_id: str) -> bool:
        answer = await self._ask(context, arguments, call_id)
        if answer and answer.needed_approval:
            # A call that an approver has already decided on is an earlier run's, so there is nothing to pause for.
            return answer.approval_id is not None
        return self._toolset.checkpoint

    async def __call__(self, context: ToolContext[Any], text: str) -> str | list[ToolOutputText | ToolOutputImage]:
        try:
            arguments, rounded = _json.loads(text), json.loads(text)
        except ValueError:
            # The coordinator tells the model what is wrong with them.
            arguments = rounded = text
        notes = []
        address = self._address_of(context, context.tool_call_id)
        is_resumed = context.is_tool_approved(self.name, context.tool_call_id)
        asked = await self._ask(context, rounded, context.tool_call_id) if is_resumed or arguments != rounded else None
        if asked and asked.needed_approval:
            if is_resumed:
                # This run made the call before it paused, so it is not another attempt.
                address = replace(address, attempt_id=None)
            if arguments != rounded:
                # `needs_approval` made the call with floats, and the exact digits must not make a second.
                arguments = rounded
                notes.append({"type": "text", "text": ROUNDED})
        answer = await self._run(self._adapter.run(address, self.name, arguments, may_pause=False))
        answer.content.extend(notes)
        return [_convert(part) for part in answer.content] if answer.text is None else answer.text

    async def is_enabled(self, context: Context, _agent: object) -> bool:
        """No tool is told that its call was rejected, but this runs as soon as the run resumes."""
        if self.rejected_calls(context):
            await self._toolset.withdraw_rejected_calls(context)
        return True

    def rejected_calls(self, context: Context) -> list[CallAddress]:
        # The SDK has no public list of a run's calls. After `always_reject`, it counts every one of them as rejected.
        open_ids = [call_id for call_id, call in context._tool_invocations.items() if not call.completed]
        rejected_ids = [call_id for call_id in open_ids if context.is_tool_approved(self.name, call_id) is False]
        return [self._address_of(context, call_id) for call_id in rejected_ids]

    async def find_paused(self, context: Context, call_id: str, text: str) -> Answer | None:
        try:
            arguments = json.loads(text or "{}")
        except ValueError:
            return None
        if not self._asks_early(arguments):
            return None
        if found := await self._run(self._adapter.find(self._address_of(context, call_id))):
            return found
        # An agent that runs as a tool has a context of its own, so its call is at another place.
        return await self._run(self._adapter.request_approval(CallAddress(call_id, None), self.name, arguments))

    async def _ask(self, context: Context, arguments: object, call_id: str) -> Answer | None:
        """Makes the call only if it needs approval."""
        if not self._asks_early(arguments):
            return None
        return await self._run(self._adapter.request_approval(self._address_of(context, call_id), self.name, arguments))

    def _asks_early(self, arguments: object) -> bool:
        """Whether a call that needs approval is made before the run pauses.

        It is left to `__call__` if the application has replaced `needs_approval`, if a guardrail has yet to judge the
        call, or if only `__call__` has all of its digits.
        """
        is_own_pause = self._may_pause and self.function.needs_approval == self.needs_approval
        return is_own_pause and not self.function.tool_input_guardrails and not _may_be_rounded(arguments)

    def _address_of(self, context: Context, call_id: str) -> CallAddress:
        """The SDK lets a run use a call id once, so what preceded the run is enough for the place."""
        items: list[Any] = [item for item in context.turn_input if isinstance(item, dict)]
        said = [_text_of(item["content"]) for item in items if item.get("role") == "user"]
        earlier_uses = sum(item.get("call_id") == call_id and "output" in item for item in items)
        given = self._toolset.conversation
        conversation = given(context.context) if callable(given) else given
        # With the tool's name in the place, a search by call id finds no call of another tool.
        place = [conversation, said, earlier_uses, self.name]
        return CallAddress(call_id, place, str(uuid.uuid4()))


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _may_be_rounded(value: object) -> bool:
    if isinstance(value, float):
        return not abs(value) <= sys.float_info.max or float(f"{value:.{sys.float_info.dig}g}") != value
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(map(_may_be_rounded, inner))


def _convert(part: dict[str, str]) -> ToolOutputText | ToolOutputImage:
    if part["type"] == "text":
        return ToolOutputText(text=part["text"])
    return ToolOutputImage(image_url=f"data:{part['media_type']};base64,{part['data']}")
