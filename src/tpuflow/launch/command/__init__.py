"""Runs the user's own command on every host."""
