"""The container image: its Dockerfile, its locked dependencies, and building it."""
