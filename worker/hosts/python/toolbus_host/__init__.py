"""Runs a `python` tool inside its sandbox. Apart from `conversion` and `schemas`, it needs only the standard library."""
