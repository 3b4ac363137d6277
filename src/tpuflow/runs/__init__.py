"""A run's records and artifacts, the model registry, locks and caches."""
