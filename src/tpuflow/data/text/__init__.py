"""From text to packed rows of tokens."""
