"""The engine that generates: continuous batching, on replicas that do not wait for each other."""
