"""A training run, from the outside in. Only this package knows about its threads.

run (one invocation: checkpoints, signals, export) -> preflight (what can be refused early)
    -> steps (builds the parts, updates after each job) -> threads (targets feed drafters)
"""
