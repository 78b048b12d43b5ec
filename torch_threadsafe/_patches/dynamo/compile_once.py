"""Dynamo looks in its cache, misses, waits for the compile lock, and then compiles without looking again.

Twelve threads that meet a new shape together compile it up to twelve times. That uses up
`recompile_limit`, after which new shapes run eagerly. Here the thread looks again once it has the lock.
"""

import weakref
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits
from ..._patch import Patch
from ..._stats import count
from ..groundwork import LOCK
from ..groundwork.dynamo_support import C_EVAL_FRAME, share_lock
from . import cache_miss
from .cache_entries import HIDE_PLACEHOLDERS, Placeholder, real_entries

patch = Patch("compile_once", "threads that miss the cache together cause one compile", uses=LOCK)

_SHARED_REGION = -1


class _Fresh(NamedTuple):
    """A compile's result. The C++ files it only after the lock is released, so the cache may lack it."""

    code: CodeType
    backend: object
    region: int
    result: weakref.ref[Any]  # alive until the compiling thread has run it


_fresh: list[_Fresh] = []  # protected by the compile lock


@patch.step(
    "torch._dynamo.convert_frame: ConvertFrameReturn output_codes",
    "torch._dynamo.eval_frame: innermost_backend",
    "torch._dynamo.types: GuardedCode",
    "torch._dynamo.distributed: _GUARD_PG",
    "torch._dynamo.config: disable",
    f"{C_EVAL_FRAME}: _CacheEntry.backend _CacheEntry.code _CacheEntry.compile_id",
    "torch._C: _len_torch_dispatch_stack",
    needs=[share_lock, cache_miss.intercept, *HIDE_PLACEHOLDERS],
)
def look_again(
    edits: Edits,
    convert_frame: ModuleType,
    eval_frame: ModuleType,
    types: ModuleType,
    distributed: ModuleType,
    config: ModuleType,
) -> None:
    def current_region() -> int:
        return getattr(convert_frame, "get_eval_frame_isolate_recompiles_id", lambda: _SHARED_REGION)()

    def compile_once(miss: cache_miss.Miss) -> Any:
        if config.disable or torch._C._len_torch_dispatch_stack():  # Dynamo may answer without the lock
            return miss.compile()
        frame, backend, region = miss.frame, eval_frame.innermost_backend(miss.callback), current_region()
        with compile_lock:
            # With guard collectives, a rank recompiles despite a hit so as to stay in step with the others.
            found = _find(frame, backend, region) if distributed._GUARD_PG is None else None
            if found is not None:
                count("duplicates_avoided")
                return convert_frame.ConvertFrameReturn(
                    apply_to_code=False,
                    guarded_code=types.GuardedCode(found.code, Placeholder(), found.compile_id),
                )
            result = miss.compile()
            if result.guarded_code is not None:
                count("compiles")
                _fresh.append(_Fresh(frame.f_code, backend, region, weakref.ref(result.guarded_code)))
            return result

    edits.replace(cache_miss.cures, "compile_once", compile_once)
    edits.on_undo(_fresh.clear)


def unfiled(code: CodeType) -> list[Any]:
    """The results for `code` that its cache may not have yet. Call this under the compile lock."""
    return [result for each in _fresh if each.code is code and (result := each.result()) is not None]


def _find(frame: Any, backend: object, region: int) -> Any:
    """The cache entry or fresh result whose guards pass for `frame`, or None."""
    # Forget results from before a reset(), which empties the set of output codes.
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
            return candidate if candidate.code is not None else None  # None: invalidated just now
    return None
