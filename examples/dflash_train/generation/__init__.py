"""Many continuations at once, for `regenerate`. It knows tokens, and nothing of conversations.

    pool (tasks in, results out in order) -> line (requests) -> one thread for each engine

An engine is `continuous` (paged cache, CUDA graphs), `batches` (any target) or `endpoint` (a server).
"""
