"""Kubeflow pipelines that train, check and run Flax models on Cloud TPUs."""

__version__ = "0.1.0"
