"""`compile_in_background`: a cache miss runs eagerly, while a worker compiles its frame.

misses     what happens on a miss: take a finished compile, or ask for one
frames     a frame and its thread's settings, kept for the worker
stability  refuses a compile if something that it read changed under it
worker     the thread and its queue
"""

from . import misses
