"""TFDS builders that ship with tpuflow."""
