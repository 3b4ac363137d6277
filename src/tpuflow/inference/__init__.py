"""Evaluation, batch prediction and generation."""
