"""Estimates a run's memory, time and cost, and chooses what its settings leave open."""
