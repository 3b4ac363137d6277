"""The graphs of the pipelines, and their compilation to YAML."""
