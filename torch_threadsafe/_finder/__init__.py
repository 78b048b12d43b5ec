"""The race finder. It is a tool for tests, so unlike `install()` it is slow and reads the program's source.

lines     What each line of a file may read and write.
tracing   Follows each thread line by line, and finds the objects that those names stand for.
ordering  Whether a hand-over or a lock lies between two accesses.
states    Remembers accesses, and reports two that conflict with nothing between them.
"""
