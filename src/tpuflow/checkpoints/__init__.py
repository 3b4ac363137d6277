"""Saving, restoring and exporting weights."""
