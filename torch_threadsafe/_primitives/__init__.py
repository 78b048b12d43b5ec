"""What the patches are made of. Nothing here touches a private name of torch's; the steps do that.

The cures:
    scope, per_thread   A value belongs to a block of work, or to a thread, instead of to the process.
    swap                A function is replaced for one block of work, and the others still get the original.
    lock                Everything that traces or compiles takes turns on Dynamo's lock.
    turns               Callers that need indivisible state set the same way run together, and others wait.

How they are put into torch:
    edits, rewrite      Changes to attributes and to functions' code, which can be undone.
    source              The new code for those functions.
    module_globals      Puts a scoped or per-thread value in the place of a module's global.
    watched             Catches other libraries' assignments to a function, and gives it a scoped value.
    hand_written        Tells which of such assignments are blocks.

What they stand on:
    forks, threads      Locks that survive a fork, and which other threads exist.
    work                Which thread or task handed out the work that is being done.

Lock order, outermost first: forward-mode AD and other turns, a mask build or a kernel tuning, the compile
lock, CUDA graph recording and its gate, the lock on draws, Python's import locks, the registry's lock, the
lock on scopes, then leaf locks under which nothing is taken.
"""
