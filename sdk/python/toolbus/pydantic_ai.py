"""Gives toolbus's tools to a Pydantic AI agent. It needs the extra `pydantic-ai`."""

from __future__ import annotations

import base64
import copy
import itertools
import uuid
from typing import TYPE_CHECKING, Any

from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition, ToolReturn
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, ToolReturnPart
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from . import _json
from ._agent import Adapter, AdapterOptions, Answer, CallAddress
from ._errors import ToolError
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

    def __init__(
        self, client: BaseClient | None = None, *, id: str = "toolbus", **options: Unpack[AdapterOptions]
    ) -> None:
        self._adapter = Adapter(client, options)
        self._run = self._adapter.transport.run_async
        self._id = id
        self._context: RunContext[Any] | None = None

    @property
    def id(self) -> str:
        return self._id

    async def for_run(self, ctx: RunContext[Any]) -> Toolset:
        return copy.copy(self)

    async def __aexit__(self, *args: object) -> None:
        """A resumed run may pause again before its next step, and a call that it was denied must not wait for that."""
        if self._context and not any(args):
            await self._withdraw_denied_calls(self._context)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        # Pydantic AI answers a denied or an interrupted call without asking its tool. This runs before the model.
        self._context = ctx
        await self._withdraw_denied_calls(ctx)
        await self._finish_interrupted_calls(ctx)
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
        address = _address_of(_last_reply(ctx), ctx.tool_call_id)
        is_overridden = ctx.tool_call_approved and await self._replace_paused_call(ctx, name, tool_args)
        # Another pause would lose the overriding arguments.
        answer = await self._run(self._adapter.run(address, name, tool_args, may_pause=not is_overridden))
        if answer.approval_id:
            raise ApprovalRequired({"approval_id": answer.approval_id, "invocation_id": answer.invocation_id})
        if answer.is_error:
            raise ToolFailed(answer.text or "")
        return ToolReturn(_content_of(answer), metadata=answer.record)

    async def _replace_paused_call(self, ctx: RunContext[Any], name: str, arguments: dict[str, Any]) -> bool:
        """Arguments that were overridden make another call, and only one of the two may run."""
        reply = _last_reply(ctx)
        paused = await self._find(reply, ctx.tool_call_id, name)
        if paused is None or paused.invocation_id is None:
            return False
        resumed = await self._run(self._adapter.request_approval(_address_of(reply, ctx.tool_call_id), name, arguments))
        if resumed.invocation_id == paused.invocation_id:
            return False
        try:
            await self._run(self._adapter.withdraw(paused))
        except ToolError:
            await self._run(self._adapter.withdraw(resumed))
            raise
        return True

    async def _withdraw_denied_calls(self, ctx: RunContext[Any]) -> None:
        reply = _last_reply(ctx)
        denied = [await self._find(reply, part.tool_call_id, part.tool_name) for part in _latest_returns(ctx, "denied")]
        await self._run(self._adapter.withdraw(*denied))

    async def _finish_interrupted_calls(self, ctx: RunContext[Any]) -> None:
        """Such a call went on, and a model that heard nothing of it would make it again."""
        for part in _latest_returns(ctx, "interrupted"):
            address = _address_of(_last_reply(ctx), part.tool_call_id)
            if address.place and await self._run(self._adapter.find(address)):
                answer = await self._run(self._adapter.wait_for(address))
                part.content, part.metadata = _content_of(answer), answer.record
                part.outcome = "failed" if answer.is_error else "success"

    async def _find(self, reply: ModelResponse | None, call_id: str | None, name: str) -> Answer | None:
        address = _address_of(reply, call_id)
        if address.place is not None:
            return await self._run(self._adapter.find(address))
        # The call id alone may also be another conversation's.
        for call in reply.tool_calls if reply else []:
            if call.tool_call_id == call_id:
                return await self._run(self._adapter.request_approval(address, name, call.args or {}))
        return None


def _last_reply(ctx: RunContext[Any]) -> ModelResponse | None:
    return next((message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)), None)


def _latest_returns(ctx: RunContext[Any], outcome: str) -> list[ToolReturnPart]:
    """Returns the answers to the last reply's calls that have this outcome."""
    requests = itertools.takewhile(lambda message: not isinstance(message, ModelResponse), reversed(ctx.messages))
    parts = (part for message in requests for part in message.parts)
    return [part for part in parts if isinstance(part, ToolReturnPart) and part.outcome == outcome]


def _address_of(reply: ModelResponse | None, call_id: str | None) -> CallAddress:
    """A reply's time is its place, since that stays the same when older messages are dropped."""
    if call_id is None or reply is None:
        return CallAddress(str(uuid.uuid4()), None)
    if reply.run_id is None:
        # The history has been rebuilt, as from a web page's messages, and has lost its times.
        return CallAddress(call_id, None, attempt_id=str(uuid.uuid4()))
    return CallAddress(call_id, [reply.conversation_id, reply.timestamp.timestamp()])


def _content_of(answer: Answer) -> str | list[str | BinaryContent]:
    return [_convert(part) for part in answer.content] if answer.text is None else answer.text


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
