"""A stdio MCP server that does what each call's `steps` say, or else those of its tool in $DIR/tools.json."""

import json
import os
import queue
import sys
import threading
import time
import uuid
from pathlib import Path

DIR = Path(os.environ["DIR"])
SELF = uuid.uuid4().hex
IS_MODERN = "IS_MODERN" in os.environ
QUESTIONS = {
    "elicitation": {
        "method": "elicitation/create",
        "params": {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}},
    },
    "sampling": {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 10}},
    "roots": {"method": "roots/list", "params": {}},
}
writing = threading.Lock()
answers = queue.Queue()
calls = []


def write(data):
    with writing:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def log(line):
    with (DIR / "log").open("a") as file:
        print(line, file=file)


def tools():
    return json.loads((DIR / "tools.json").read_text())


def call(request):
    params, result = request["params"], {}
    arguments = params.get("arguments", {})
    calls.append(params["name"])
    own = next(tool.get("steps", []) for tool in tools() if tool["name"] == params["name"])
    heard = params.get("inputResponses", {})
    for index, (step, *more) in list(enumerate(arguments.get("steps", own)))[int(params.get("requestState", 0)) :]:
        if step == "need":
            declared = params["_meta"]["io.modelcontextprotocol/clientCapabilities"]
            asked = {key: QUESTIONS[kind] for key, kind in more[0].items() if kind in declared or not declared}
            if not asked.keys() <= heard.keys():
                asking = {"resultType": "input_required", "inputRequests": asked, "requestState": str(index)}
                return send(id=request["id"], result=asking)
            result["heard"] = heard
        elif step == "latin1":
            write(more[0].replace("ID", json.dumps(request["id"])).encode("latin-1"))
        elif step == "stderr":
            sys.stderr.write("x" * more[0])
            sys.stderr.flush()
        elif step == "sleep":
            time.sleep(arguments.get("seconds", more[0]))
        elif step == "progress":
            progress = {"progressToken": params["_meta"]["progressToken"], "progress": more[0], "total": 4}
            send(method="notifications/progress", params={**progress, "message": f"step {more[0]}"})
        elif step == "ask":
            send(id=request["id"], method=more[0])
            result[more[0]] = answers.get()
        elif step == "log":
            log(more[0])
        elif step == "gate":
            while not (DIR / "gate").exists():
                time.sleep(0.05)
        elif step == "read":
            result["read"] = [Path(more[0]).suffix, Path(more[0]).read_text()]
        elif step == "long":
            result["long"] = "x" * more[0]
        elif step == "env":
            result["env"] = os.environ.get(more[0])
            result["length"] = len(result["env"])
        elif step == "endless":
            while True:
                write(b"x" * 2**20)
        elif step == "close":
            return os.close(1)
        elif step == "exit":
            os._exit(3)
        elif step == "return":
            return None
        elif step == "greet":
            text = f"Hello, {arguments['name']}!"
            return send(id=request["id"], result={"content": [{"type": "text", "text": text}]})
        else:
            return send(id=request["id"], **{step: more[0]})
    result.update(process=SELF, calls=len(calls), tool=params["name"], arguments=arguments)
    content = [{"type": "text", "text": json.dumps(heard)}] if heard else []
    return send(id=request["id"], result={"content": content, "structuredContent": result})


write(b'booting\n\n{"level":"info"}\n')
for line in sys.stdin.buffer:
    message = json.loads(line)
    method = message.get("method")
    if method is None:
        answers.put(message.get("result", message.get("error")))
    elif method == "initialize" and IS_MODERN:
        send(id=message["id"], error={"code": -32601, "message": "no such method"})
    elif method == "server/discover":
        about = {"supportedVersions": ["2026-07-28"], "capabilities": {}, "ttlMs": 0, "cacheScope": "private"}
        send(id=message["id"], result={"resultType": "complete", **about})
    elif method == "initialize":
        while (DIR / "hang").exists() and "MAY_HANG" in os.environ:
            time.sleep(0.05)
        about = {"name": "scripted", "version": "1"}
        send(id=message["id"], result={"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": about})
    elif method == "tools/list":
        send(id=message["id"], result={"tools": tools()})
    elif method == "tools/call":
        threading.Thread(target=call, args=[message], daemon=True).start()
    elif method == "notifications/cancelled":
        log("cancelled")
