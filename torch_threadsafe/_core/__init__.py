"""What the patches are made of.

    context        Which blocks and streams are in force on a thread, and how hand-overs pass them on.
    slot           A value that depends on the context.
    attributes     Puts a slot in the place of a module's global, or of a function.
    turns          Callers that agree run together, and others wait.
    compile_lock   The turn of whatever traces or compiles. It is Dynamo's own lock.
    stream         The states of a random generator, and which of them a thread draws from.
    locks          Locks that survive an interrupt and a fork.

Lock order, outermost first: turns, a mask build or a kernel tuning, the compile lock, CUDA graph recording
and its gate, a generator's lock, Python's import locks, the registry's lock, the lock on blocks, then leaf
locks under which nothing is taken. Where the holder of the compile lock has to wait for a turn or an import,
it lends the lock meanwhile.
"""
