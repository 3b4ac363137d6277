"""Hand compiled YAML to something that runs it."""
