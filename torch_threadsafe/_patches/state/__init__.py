"""Process-wide options, switches and generators."""

from . import (
    backend_flags,
    compiler_options,
    global_settings,
    incurable_races,
    mode_flags,
    random_streams,
    scoped_switches,
    sdpa_kernel,
    stance,
)
