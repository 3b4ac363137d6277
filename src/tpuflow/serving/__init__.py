"""Models that stay in memory: for `load_model`, and behind an HTTP server."""
