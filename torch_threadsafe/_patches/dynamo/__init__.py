"""Dynamo's cache and its lock. `cache_miss` shows the whole path of a call that has to compile."""

from . import (
    cache_reset,
    compile_lock,
    compile_once,
    data_parallel,
    device_guard,
    fullgraph,
    lazy_backward,
    tracebacks,
    warm_lookups,
)
