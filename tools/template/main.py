from toolbus import tool


@tool(
    name="TOOL_ID",
    # With pure or read, a call may be retried and cached. Leave this out if the tool changes anything.
    side_effects="pure",
    examples=[{"parameters": {"name": "world"}, "result": {"greeting": "Hello, world!"}}],
)
def greet(name: str) -> dict[str, str]:
    """Greets somebody by name.

    Args:
        name: Whom to greet.
    """
    return {"greeting": f"Hello, {name}!"}
