"""What the scripted agents share: the model's script, their saved state, and their report.

An agent is run as `python agent_FRAMEWORK.py JOB`, where JOB is JSON with:
- `steps`: the model's calls, one a reply. A third item of "die" kills the process once that call has returned, before
  anything is saved. `UPLOAD` in the arguments stands for the URI in the user's message.
- `state`: a folder. If it has no state yet, the agent uploads a file and begins a conversation with `prompt`.
- `new_ids` gives each call a random id, and `pauses_before` names tools before which the agent pauses by itself.
- `options` for the adapter, and `deny` to answer a pause with the framework's own rejection.
It prints a line of JSON for each result that the model is given, and for a pause or its end.
"""

import json
import os
import re
import signal
import sys
from pathlib import Path

import toolbus

JOB = json.loads(sys.argv[1])
STATE = Path(JOB["state"], "state")
OPTIONS = JOB.get("options", {})
DENIES = JOB.get("deny", False)


def report(**fields):
    print(json.dumps(fields), flush=True)


def first_prompt():
    sheet = toolbus.Client().upload(b"sku,quantity\nPOT-1,3\n", name="sales.csv")
    return f"{JOB['prompt']} {sheet.uri}"


def die_after(result_count):
    """Kills the process if the script says so, the first time that a step's result gets here."""
    marker = Path(JOB["state"], f"died after {result_count}")
    if result_count and JOB["steps"][result_count - 1][2:] == ["die"] and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def next_call(prompt, tool_names, results):
    """Plays the model. `results` has the `text`, the `images` and `is_error` of each result so far."""
    if results:
        die_after(len(results))
        report(step=len(results) - 1, **results[-1])
    if len(results) == len(JOB["steps"]):
        return None
    name, arguments = JOB["steps"][len(results)][:2]
    assert name in tool_names, tool_names
    return name, arguments.replace("UPLOAD", re.search(r"toolbus://\S+", prompt)[0])
