"""The family `decoder`."""
