"""Starts a job's workers on hosts that the user already holds, through `ssh`."""
