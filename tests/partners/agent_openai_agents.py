"""An agent of the OpenAI Agents SDK that follows a script. It saves its state when it is interrupted."""

import asyncio
import uuid

from agent_script import DENIES, JOB, OPTIONS, STATE, first_prompt, next_call, report
from agents import Agent, Runner, RunState, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from toolbus.openai_agents import approval_ids, get_tools


def describe(output):
    parts = [{"text": output}] if isinstance(output, str) else output
    text = "\n".join(part["text"] for part in parts if "text" in part)
    images = [part["image_url"].partition(",")[2] for part in parts if "image_url" in part]
    # The SDK has no mark for a failed call.
    return {"text": text, "images": images, "is_error": text.startswith("E3")}


def respond(request):
    results = [describe(item["output"]) for item in request.input if "output" in item]
    call = next_call(request.input[0]["content"], [tool.name for tool in request.tools], results)
    # The SDK refuses a call id that a run has already used.
    call_id = uuid.uuid4().hex if JOB.get("new_ids") else f"call_{len(results)}"
    return [function_call(*call, call_id=call_id) if call else assistant_message("done")]


set_tracing_disabled(True)
agent = Agent(name="Clerk", model=ScriptedModel([ModelStep.respond(respond)] * 20), tools=get_tools(**OPTIONS))
for tool in agent.tools:
    if tool.name in JOB.get("pauses_before", []):
        tool.needs_approval = True


async def main():
    start = await RunState.from_string(agent, STATE.read_text()) if STATE.exists() else first_prompt()
    for item in start.get_interruptions() if STATE.exists() else []:
        if DENIES:
            start.reject(item)
        else:
            start.approve(item)
    run = await Runner.run(agent, start, max_turns=20)
    if run.interruptions:
        STATE.write_text(run.to_state().to_string())
        (approval_id,) = (await approval_ids(run)).values() or [""]
        report(paused=approval_id)
    else:
        report(final=run.final_output)


asyncio.run(main())
