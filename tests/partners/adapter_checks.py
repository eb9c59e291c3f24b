"""Checks how the adapters meet less usual agents: python adapter_checks.py CHECK. A failed check raises."""

import asyncio
import os
import sys
import uuid

import pytest
from toolbus import Client, ToolError

approver = Client(key=os.environ["APPROVER_KEY"])


def waiting():
    return [call["invocation_id"] for call in approver.approvals()]


def approve_and_wait(approval_id):
    approver.approve(approval_id)
    Client().get(approval_id).result()


def pydantic_ai():
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ToolApproved, capture_run_messages
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
    from pydantic_ai.models.function import FunctionModel
    from toolbus.pydantic_ai import Toolset

    def model(messages, _):
        last = messages[-1].parts[-1]
        if isinstance(last, ToolReturnPart):
            return ModelResponse([TextPart(last.content)])
        name, order = last.content.split()
        return ModelResponse([ToolCallPart(name, {"order": order}, "call_0")])

    def agent(**options):
        return Agent(FunctionModel(model), toolsets=[Toolset(**options)], output_type=[str, DeferredToolRequests])

    def resume(history, decision):
        results = DeferredToolResults(approvals={"call_0": decision})
        return agent().run_sync(message_history=history, deferred_tool_results=results).output

    # Two conversations share a call id, and the first has lost its times.
    first, second = (agent().run_sync(f"refund {order}").all_messages() for order in "ab")
    _, second_id = waiting()
    resume([type(message)(message.parts) for message in first], False)
    assert waiting() == [second_id]

    approve_and_wait(second_id)
    with pytest.raises(ToolError, match="E3151"):
        resume(second, ToolApproved(override_args={"order": "c"}))
    assert waiting() == []

    # The run fails while its call goes on, and Pydantic AI marks that call as interrupted.
    with capture_run_messages() as history, pytest.raises(ToolError, match="E3115"):
        agent(timeout=0).run_sync("credit d")
    assert "payment" in agent().run_sync(message_history=history).output


def langgraph():
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph
    from langgraph.types import Command
    from toolbus.langchain import get_tools

    tools = {tool.name: tool for tool in get_tools()}

    def own_node(_):
        whole_call = {"type": "tool_call", "id": "call_0", "name": "credit", "args": {}}
        credits = [tools["credit"].invoke({}), tools["credit"].invoke({}), tools["credit"].invoke(whole_call).text]
        return {"results": [*credits, tools["refund"].invoke({})]}

    graph = StateGraph(dict).add_node(own_node).add_edge(START, "own_node").compile(InMemorySaver())
    thread = {"configurable": {"thread_id": "1"}}
    assert "__interrupt__" in graph.invoke({"results": []}, thread)
    approver.approve(*waiting())
    # The node runs again from its start.
    assert len(set(graph.invoke(Command(resume=True), thread)["results"])) == 4
    assert "payment" in tools["credit"].invoke({})


def one_id_for_two_calls():
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from toolbus.langchain import get_tools

    graph = StateGraph(MessagesState).add_node(ToolNode(get_tools())).add_edge(START, "tools").compile()
    reply = AIMessage("", tool_calls=[{"id": "call_0", "name": "credit", "args": {}}] * 2)
    _, first, second = graph.invoke({"messages": [reply]})["messages"]
    assert first.text != second.text


async def openai_agents():
    from agents import Agent, Runner, ToolGuardrailFunctionOutput, tool_input_guardrail
    from agents.testing import ScriptedModel, assistant_message, function_call
    from toolbus.openai_agents import approval_ids, get_tools

    def agent(name, arguments, tools):
        steps = [[function_call(name, arguments, call_id=uuid.uuid4().hex)], [assistant_message("done")]]
        return Agent(name=name, model=ScriptedModel(steps), tools=tools)

    assert (await Runner.run(agent("credit", "", get_tools()), "Go.")).final_output == "done"

    # An approver is not asked about a call that a guardrail refuses.
    (guarded,) = (tool for tool in get_tools() if tool.name == "refund")
    guarded.tool_input_guardrails = [tool_input_guardrail(lambda _: ToolGuardrailFunctionOutput.reject_content("No."))]
    assert (await Runner.run(agent("refund", {}, [guarded]), "Go.")).final_output == "done"
    assert waiting() == []

    inner = agent("refund", {}, get_tools())
    outer = agent("clerk", {"input": "Refund it."}, [inner.as_tool("clerk", "Refunds.")])
    run = await Runner.run(outer, "Go.")
    assert list((await approval_ids(run)).values()) == waiting()
    approver.approve(*waiting())
    state = run.to_state()
    state.approve(*state.get_interruptions())
    assert (await Runner.run(outer, state)).final_output == "done"
    assert "payment" in inner.model.last_call.input[-1]["output"]


async def always_reject():
    from agents import Agent, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call
    from toolbus.openai_agents import approval_ids, get_tools

    replies = [["credit", "refund"], ["refund", "credit"], ["refund"]]
    steps = [[function_call(name, {}, call_id=uuid.uuid4().hex) for name in names] for names in replies]
    agent = Agent(name="Clerk", model=ScriptedModel([*steps, [assistant_message("done")]]), tools=get_tools())
    run = await Runner.run(agent, "Go.")
    approver.approve(*waiting())
    state = run.to_state()
    state.approve(*state.get_interruptions())
    run = await Runner.run(agent, state)
    (denied,) = (await approval_ids(run)).values()

    # The calls that have run are left alone, and no approver is asked about the last refund.
    state = run.to_state()
    state.reject(*state.get_interruptions(), always_reject=True)
    assert (await Runner.run(agent, state)).final_output == "done"
    assert Client().get(denied).status() == "cancelled"
    assert waiting() == []


async def twin_conversations():
    """Whatever pauses the run, a second conversation that looks the same is told of each replay."""
    from agents import Agent, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call
    from toolbus.openai_agents import approval_ids, get_tools

    async def converse(tools, prompt, always_approve):
        names = ["peek", "credit", "refund"]
        is_search = len(tools) == 2
        calls = [("call_tool", {"tool_id": name}) if is_search else (name, {}) for name in names]
        steps = [[function_call(*call, call_id=f"call_{index}")] for index, call in enumerate(calls)]
        agent = Agent(name="Clerk", model=ScriptedModel([*steps, [assistant_message("done")]]), tools=tools)
        run = await Runner.run(agent, prompt)
        while run.interruptions:
            assert list((await approval_ids(run)).values()) == waiting()
            for approval_id in waiting():
                approve_and_wait(approval_id)
            state = run.to_state()
            state.approve(*state.get_interruptions(), always_approve=always_approve)
            run = await Runner.run(agent, state)
        outputs = [item.output for item in run.new_items if item.type == "tool_call_output_item"]
        return ["was not repeated" in output for output in outputs]

    own_pause = get_tools()
    for tool in own_pause:
        if tool.name != "refund":
            tool.needs_approval = True
    for tools, always_approve in [
        (get_tools(checkpoint=True), False),
        (get_tools(checkpoint=True), True),
        (get_tools(checkpoint=True, search=True), False),
        (own_pause, False),
    ]:
        prompt = uuid.uuid4().hex
        assert await converse(tools, prompt, always_approve) == [False, False, False]
        assert await converse(tools, prompt, always_approve) == [False, True, True]


def pydantic_ai_denials():
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
    from pydantic_ai.messages import ModelResponse, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from toolbus.pydantic_ai import Toolset

    model = FunctionModel(lambda *_: ModelResponse([ToolCallPart("refund", {}, call_id) for call_id in "ab"]))
    agent = Agent(model, toolsets=[Toolset()], output_type=[str, DeferredToolRequests])

    def pause():
        run = agent.run_sync("Go.")
        return run.all_messages(), *(run.output.metadata[call_id]["approval_id"] for call_id in "ab")

    def resume(history, **approvals):
        agent.run_sync(message_history=history, deferred_tool_results=DeferredToolResults(approvals=approvals))

    # The run pauses again for the second call, so it takes no step.
    history, _, second = pause()
    resume(history, a=False, b=True)
    assert waiting() == [second]
    approve_and_wait(second)

    history, first, _ = pause()
    approve_and_wait(first)
    with pytest.raises(ToolError, match="E3151"):
        resume(history, a=False, b=False)
    assert waiting() == []


async def openai_agents_denials():
    from agents import Agent, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call
    from toolbus.openai_agents import approval_ids, get_tools

    async def pause():
        calls = [function_call("refund", {}, call_id=uuid.uuid4().hex) for _ in range(2)]
        agent = Agent(name="Clerk", model=ScriptedModel([calls, [assistant_message("done")]]), tools=get_tools())
        run = await Runner.run(agent, "Go.")
        return agent, run.to_state(), *(await approval_ids(run)).values()

    agent, state, first, second = await pause()
    denied, approved = state.get_interruptions()
    state.reject(denied)
    state.approve(approved)
    resumed = asyncio.create_task(Runner.run(agent, state))
    with pytest.raises(ToolError, match="cancelled"):
        await asyncio.to_thread(Client().get(first).result, timeout=60)
    approver.approve(second)
    await resumed

    agent, state, first, _ = await pause()
    approve_and_wait(first)
    for item in state.get_interruptions():
        state.reject(item)
    with pytest.raises(Exception, match="E3151"):
        await Runner.run(agent, state)
    assert waiting() == []


if running := globals()[sys.argv[1]]():
    asyncio.run(running)
