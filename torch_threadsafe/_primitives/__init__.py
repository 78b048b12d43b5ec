"""The few mechanisms that the patches are made of.

Lock order, outermost first: a mask build or a kernel tuning, the compile lock, CUDA graph recording,
Python's import locks, the registry's lock, then leaf locks under which nothing else is taken.
"""
