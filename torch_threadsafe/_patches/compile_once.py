"""Dynamo looks in its cache, misses, waits for the compile lock, and then compiles without looking again.

Twelve threads that meet a new shape together compile it up to twelve times. That uses up
`recompile_limit`, after which new shapes run eagerly. Here the thread looks again once it has the lock.
"""

import weakref
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import eval_frame as c_eval_frame

from .._patch import Patch
from .._primitives.cache_entries import Placeholder, hide_placeholders, real_entries
from .._primitives.edits import Edits
from .._primitives.frames import Callback, in_skipped_file, wrap_frame_callback
from .._primitives.lock import compile_lock
from .._stats import count

patch = Patch("compile_once", "threads that miss the cache together cause one compile")

_SHARED_REGION = -1


class _Fresh(NamedTuple):
    """A compile's result. The C++ files it only after the lock is released, so the cache may lack it."""

    code: CodeType
    backend: object
    region: int
    result: weakref.ref[Any]  # alive until the compiling thread has run it


_fresh: list[_Fresh] = []  # protected by the compile lock


@patch.step(
    "torch._dynamo", "torch._dynamo.convert_frame", "torch._dynamo.types", "torch._dynamo.distributed"
)
def _look_again(
    edits: Edits, dynamo: ModuleType, convert_frame: ModuleType, types: ModuleType, distributed: ModuleType
) -> None:
    guarded_code, innermost_backend = types.GuardedCode, dynamo.eval_frame.innermost_backend
    current_region = getattr(c_eval_frame, "get_eval_frame_isolate_recompiles_id", lambda: _SHARED_REGION)

    def on_miss(callback: Callback, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        # Dynamo passes over all of these without the lock, and so must we.
        if in_skipped_file(frame) or dynamo.config.disable or torch._C._len_torch_dispatch_stack():
            return callback(frame, cache_entry, frame_state)
        backend, region = innermost_backend(callback.__self__), current_region()  # type: ignore[attr-defined]
        with compile_lock:
            # With guard collectives, a rank recompiles despite a hit so as to stay in step with the others.
            found = _find(frame, backend, region) if distributed._GUARD_PG is None else None
            if found is not None:
                count("duplicates_avoided")
                return convert_frame.ConvertFrameReturn(
                    apply_to_code=False,
                    guarded_code=guarded_code(found.code, Placeholder(), found.compile_id),
                )
            result = callback(frame, cache_entry, frame_state)
            if result.guarded_code is not None:
                count("compiles")
                _fresh.append(_Fresh(frame.f_code, backend, region, weakref.ref(result.guarded_code)))
            return result

    hide_placeholders(edits)
    wrap_frame_callback(edits, on_miss)
    edits.on_undo(_fresh.clear)


def _find(frame: Any, backend: object, region: int) -> Any:
    """The cache entry or fresh result whose guards pass for `frame`, or None."""
    # A result that reset() has disowned since is no longer among the output codes.
    current = torch._dynamo.convert_frame.output_codes
    _fresh[:] = [f for f in _fresh if (result := f.result()) is not None and result.code in current]
    candidates = [(f.result(), f.backend, f.region) for f in _fresh if f.code is frame.f_code]
    for entry in real_entries(frame.f_code):
        candidates.append((entry, entry.backend, getattr(entry, "isolate_recompiles_id", _SHARED_REGION)))
    for candidate, its_backend, its_region in candidates:
        if candidate is None or its_region not in (region, _SHARED_REGION):
            continue
        if (its_backend is backend or its_backend == backend) and candidate.guard_manager.check(
            frame.f_locals
        ):
            return candidate if candidate.code is not None else None  # None: its guards' objects just died
    return None
