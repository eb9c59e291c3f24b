"""Prints what FastMCP makes of each case in `signatures`, and the names that its schema for that function has."""

import asyncio
import inspect
import json
import logging

import signatures
from fastmcp import Client, FastMCP


async def main():
    logging.disable()
    server = FastMCP()
    for function in dict.fromkeys(function for function, _, _ in signatures.CASES):
        server.tool(function)
    outcomes = []
    async with Client(server) as client:
        listed = {each.name: each for each in await client.list_tools()}
        for function, parameters, difference in signatures.CASES:
            tool = listed[function.__name__]
            outcome = {"tool_id": tool.name, "parameters": parameters, "difference": difference}
            outcome["properties"] = list(tool.input_schema["properties"])
            outcome["required"] = tool.input_schema.get("required")
            try:
                reply = await client.call_tool(tool.name, parameters)
            except Exception as error:  # noqa: BLE001
                outcome["error"] = str(error)
            else:
                result = reply.content[0].text if reply.structured_content is None else reply.structured_content
                if inspect.isgeneratorfunction(function):  # Its list comes only as text.
                    result = json.loads(result)
                is_wrapped = (tool.output_schema or {}).get("x-fastmcp-wrap-result")
                outcome["result"] = result["result"] if is_wrapped else result
            outcomes.append(outcome)
    print(json.dumps(outcomes))


asyncio.run(main())
