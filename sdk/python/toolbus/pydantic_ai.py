"""Gives toolbus's tools to a Pydantic AI agent. It needs the extra `pydantic-ai`."""

from __future__ import annotations

import base64
import uuid
from typing import TYPE_CHECKING, Any

from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition, ToolReturn
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, ToolReturnPart
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from . import _json
from ._agent import Adapter, AdapterOptions, CallAddress
from ._transport import BaseClient

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Toolset"]

# How often in a row the model may write arguments that are not JSON.
MAX_RETRIES = 3


class Toolset(AbstractToolset[Any]):
    """The tools that a client's key may call, as in `Agent(model, toolsets=[Toolset()])`.

    A call that needs approval ends the run with `DeferredToolRequests`, whose `metadata` has its `approval_id`.
    """

    def __init__(self, client: BaseClient | None = None, *, id: str = "toolbus", **options: Unpack[AdapterOptions]) -> None:
        self._adapter = Adapter(client, options)
        self._run = self._adapter.transport.run_async
        self._id = id

    @property
    def id(self) -> str:
        return self._id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        await self._withdraw_denied_calls(ctx)
        tools = {}
        for tool in await self._run(self._adapter.list_tools()):
            definition = ToolDefinition(
                name=tool["name"],
                description=tool["description"],
                parameters_json_schema=tool["parameters"],
                strict=False,
            )
            tools[definition.name] = ToolsetTool(
                toolset=self, tool_def=definition, max_retries=MAX_RETRIES, args_validator=_ExactArguments()
            )
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> ToolReturn:
        address = _address_of(ctx, ctx.tool_call_id)
        if ctx.tool_call_approved and (paused := await self._run(self._adapter.find(address))):
            # Arguments that were overridden make another call, and the first must not run as well.
            resumed = await self._run(self._adapter.request_approval(address, name, tool_args))
            if resumed.invocation_id != paused:
                await self._run(self._adapter.withdraw(paused))
        answer = await self._run(self._adapter.run(address, name, tool_args, may_pause=True))
        if answer.approval_id:
            raise ApprovalRequired({"approval_id": answer.approval_id, "invocation_id": answer.invocation_id})
        if answer.is_error:
            raise ToolFailed(answer.text or "")
        content = [_convert(part) for part in answer.content] if answer.text is None else answer.text
        return ToolReturn(content, metadata=answer.record)

    async def _withdraw_denied_calls(self, ctx: RunContext[Any]) -> None:
        """No tool is told that its call was denied, but this runs before the model is."""
        for message in reversed(ctx.messages):
            if isinstance(message, ModelResponse):
                return
            for part in message.parts:
                if isinstance(part, ToolReturnPart) and part.outcome == "denied":
                    denied = await self._run(self._adapter.find(_address_of(ctx, part.tool_call_id)))
                    await self._run(self._adapter.withdraw(denied))


def _address_of(ctx: RunContext[Any], call_id: str | None) -> CallAddress:
    """A reply's time is its place, since that stays the same when older messages are dropped."""
    reply = next((message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)), None)
    if call_id is None or reply is None:
        return CallAddress(str(uuid.uuid4()), None)
    if reply.run_id is None:
        # The history has been rebuilt, as from a web page's messages, and has lost its times.
        return CallAddress(call_id, None, attempt_id=str(uuid.uuid4()))
    return CallAddress(call_id, [reply.conversation_id, reply.timestamp.timestamp()])


def _convert(part: dict[str, str]) -> str | BinaryContent:
    if part["type"] == "text":
        return part["text"]
    return BinaryContent(base64.b64decode(part["data"]), media_type=part["media_type"])


class _ExactArguments:
    """Checks only that the arguments are an object, since toolbus checks the rest. It keeps every digit."""

    _validator = SchemaValidator(core_schema.dict_schema())

    def validate_json(self, input: str | bytes | bytearray, **options: Any) -> Any:
        arguments = self._validator.validate_json(input, **options)
        if options.get("allow_partial") not in (None, False, "off"):
            return arguments
        return _json.loads(input if isinstance(input, str) else bytes(input))

    def validate_python(self, input: Any, **options: Any) -> Any:
        return self._validator.validate_python(input, **options)
