"""Placeholders in Dynamo's per-function caches.

The caches belong to C++. Python can add an entry or overwrite one, but not remove one, and cannot have
code run for a frame without adding one. So where a patch needs "no entry" it leaves a placeholder: an entry
that never matches and that Dynamo's Python side is not shown, so that it counts against no limit.
"""

import sys
from types import CodeType, SimpleNamespace
from typing import Any

from torch._C._dynamo import eval_frame as c_eval_frame

from .edits import Edits, expect_parameters


class Placeholder:
    """A guard manager without a root, which the C++ lookup passes over."""

    root = diff_guard_root = None

    # A later compile asks every entry to help work out which guards tell the entries apart.
    def collect_diff_guard_sources(self) -> set[str]:
        return set()

    def populate_diff_guard_manager(self) -> None:
        pass


def real_entries(code: CodeType) -> list[Any]:
    return _without_placeholders(c_eval_frame._debug_get_cache_entry_list(code))


def _without_placeholders(entries: list[Any]) -> list[Any]:
    return [entry for entry in entries if not isinstance(entry.guard_manager, Placeholder)]


def hide_placeholders(edits: Edits) -> None:
    """Show Dynamo's limits and recompile reasons the real entries, as they are now."""
    convert_frame = sys.modules["torch._dynamo.convert_frame"]
    if hasattr(convert_frame, "_get_cache_entries_for_region"):
        edits.wrap(
            convert_frame,
            "_get_cache_entries_for_region",
            lambda wrapped, _, args, kwargs: _without_placeholders(wrapped(*args, **kwargs)),
        )
        edits.replace(convert_frame, "_get_total_cache_entry_count", lambda code: len(real_entries(code)))
    else:
        # These take the head of a linked list, as it was before the thread waited for the lock.
        for name, position in (("compute_cache_size", 1), ("get_and_maybe_log_recompilation_reasons", 0)):
            _pass_real_entries(edits, convert_frame, name, position)


def _pass_real_entries(edits: Edits, module: Any, name: str, position: int) -> None:
    order = ("frame", "cache_entry") if position else ("cache_entry", "frame")
    expect_parameters(getattr(module, name), *order)

    def with_real_entries(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        head = None
        for entry in reversed(real_entries(args[1 - position].f_code)):
            head = SimpleNamespace(
                guard_manager=entry.guard_manager, code=entry.code, compile_id=entry.compile_id, next=head
            )
        return wrapped(*args[:position], head, *args[position + 1 :], **kwargs)

    edits.wrap(module, name, with_real_entries)
