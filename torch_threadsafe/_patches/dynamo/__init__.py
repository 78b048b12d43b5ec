"""Dynamo's cache and its lock. `cache_miss` shows the whole path of a call that has to compile."""

from . import (
    cache_reset,
    changing_dicts,
    compile_lock,
    compile_once,
    data_parallel,
    device_guard,
    device_limit,
    fullgraph,
    isolated_regions,
    late_compiles,
    lazy_backward,
    tracebacks,
    warm_lookups,
)
