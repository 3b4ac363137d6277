"""A model on a mesh: building, placing and compiling it."""
