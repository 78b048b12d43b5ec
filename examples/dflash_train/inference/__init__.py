"""Decoding with the target. It knows tokens, and nothing of conversations or drafters.

    pool (tasks in, results out in order) -> line (requests) -> one thread for each engine

An engine is `continuous` (paged cache, CUDA graphs) or `batches` (any target).
"""
