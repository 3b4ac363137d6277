"""The training loop, its step, its optimizers and its logs."""
