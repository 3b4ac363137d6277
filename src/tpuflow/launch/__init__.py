"""Puts a job's workers on its accelerator, and waits for them."""
