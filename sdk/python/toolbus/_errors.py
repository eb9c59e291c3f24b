"""The exceptions that a tool raises and catches."""


class ToolError(Exception):
    """Raise this when the caller has made a mistake.

    The caller gets the message, and nothing else. The call is not retried, and the circuit breaker does not count it.
    """


class ContextError(Exception):
    """The worker has refused what a tool asked of its context. `code` is an error code, such as E3405."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
