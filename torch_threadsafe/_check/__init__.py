"""Provokes races on purpose, for `python -m torch_threadsafe check` and for the tests."""
