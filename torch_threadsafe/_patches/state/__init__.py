"""Process-wide options and switches."""

from . import (
    backend_flags,
    compiled_autograd,
    compiler_options,
    global_settings,
    hand_swaps,
    mode_flags,
    scoped_switches,
    sdpa_kernel,
    stance,
    warning_filters,
)
