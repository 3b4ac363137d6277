"""The family `vit`."""
