"""Process-wide options and switches."""

from . import (
    backend_flags,
    compiler_options,
    global_settings,
    hand_swaps,
    incurable_races,
    mode_flags,
    scoped_switches,
    sdpa_kernel,
    stance,
)
