"""Logs a long wait for the compile lock, with the stack of its holder."""

import logging
import os
import threading

from ._stacks import format_stack

log = logging.getLogger("torch_threadsafe")

PATIENCE_VARIABLE = "TORCH_THREADSAFE_LOG_WAIT_SECONDS"
_DEFAULT_PATIENCE = 30.0


def patience_seconds() -> float:
    text = os.environ.get(PATIENCE_VARIABLE)
    try:
        return float(text) if text else _DEFAULT_PATIENCE
    except ValueError:
        log.warning("%s must be a number of seconds, not %r", PATIENCE_VARIABLE, text)
        return _DEFAULT_PATIENCE


def report_wait(holder: int, waited: float) -> None:
    log.warning(
        "Thread %r has waited %.0f s for the compile lock. It is held by thread %r, which is at:\n%s",
        threading.current_thread().name,
        waited,
        next((thread.name for thread in threading.enumerate() if thread.ident == holder), holder),
        format_stack(holder),
    )
