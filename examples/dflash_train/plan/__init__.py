"""Estimates of a run's memory, time and disk, from configs alone, and the layout that suits it."""
