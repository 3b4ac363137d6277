"""Flax NNX models and the tasks they serve. They know nothing of meshes, files or pipelines."""
