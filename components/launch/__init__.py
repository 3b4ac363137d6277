"""Puts a job's workers on its accelerator, and waits for them."""

from tpuflow.components.launch.processes import is_running, launch

__all__ = ["is_running", "launch"]
