"""Six tools for a small shop."""
