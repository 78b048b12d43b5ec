"""Placeholders in Dynamo's per-function caches.

The caches belong to C++. Python can add an entry or overwrite one, but it cannot remove one, and it cannot
have code run for a frame without adding one. Where a patch needs "no entry", it therefore leaves a
placeholder. That never matches, and it is hidden from Dynamo's Python side, so it counts against no limit.
"""

from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import torch

from ..._editing.edits import Edits, expect_parameters
from ..._patch import step
from ..groundwork.dynamo_support import C_EVAL_FRAME


class Placeholder:
    """A guard manager without a root, which the C++ lookup passes over."""

    root = diff_guard_root = None

    # A later compile asks every entry to help work out which guards tell the entries apart.
    def collect_diff_guard_sources(self) -> set[str]:
        return set()

    def populate_diff_guard_manager(self) -> None:
        pass


def real_entries(code: CodeType) -> list[Any]:
    return _without_placeholders(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def _without_placeholders(entries: list[Any]) -> list[Any]:
    return [entry for entry in entries if not isinstance(entry.guard_manager, Placeholder)]


_LIST_ENTRIES = f"{C_EVAL_FRAME}: _debug_get_cache_entry_list _CacheEntry.guard_manager"


@step(
    "placeholders",
    "torch._dynamo.convert_frame: _get_cache_entries_for_region _get_total_cache_entry_count",
    _LIST_ENTRIES,
    since="2.13",
)
def hide_from_regions(edits: Edits, convert_frame: ModuleType) -> None:
    edits.wrap(
        convert_frame,
        "_get_cache_entries_for_region",
        lambda wrapped, _, args, kwargs: _without_placeholders(wrapped(*args, **kwargs)),
    )
    edits.replace(convert_frame, "_get_total_cache_entry_count", lambda code: len(real_entries(code)))


@step(
    "placeholders",
    "torch._dynamo.convert_frame: compute_cache_size get_and_maybe_log_recompilation_reasons",
    _LIST_ENTRIES,
    until="2.12",
)
def hide_from_linked_lists(edits: Edits, convert_frame: ModuleType) -> None:
    """These take the head of the list as it was before the thread waited for the lock. Pass today's."""
    _pass_real_entries(edits, convert_frame, "compute_cache_size", "frame", "cache_entry")
    _pass_real_entries(
        edits, convert_frame, "get_and_maybe_log_recompilation_reasons", "cache_entry", "frame"
    )


def _pass_real_entries(edits: Edits, module: ModuleType, name: str, *parameters: str) -> None:
    expect_parameters(getattr(module, name), *parameters)
    position = parameters.index("cache_entry")

    def with_real_entries(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        head = None
        for entry in reversed(real_entries(args[parameters.index("frame")].f_code)):
            head = SimpleNamespace(
                guard_manager=entry.guard_manager, code=entry.code, compile_id=entry.compile_id, next=head
            )
        return wrapped(*args[:position], head, *args[position + 1 :], **kwargs)

    edits.wrap(module, name, with_real_entries)


HIDE_PLACEHOLDERS = (hide_from_regions, hide_from_linked_lists)
"""What a step that leaves placeholders needs. One of the two applies to any torch."""
