"""Frees space in storage. It is a command, and no step."""
