"""A checkpoint runs its code twice, and a compile can end in between.

Compiled code saves other tensors than eager code and draws other dropout masks, so the gradients would be
wrong. Here a recomputation runs what its forward pass ran:

- Without `use_reentrant` both passes use the same cache entries. The second follows a script of the first.
- With it they use different entries, since the first has no gradients. So both stay eager until an earlier
  step has shown which entries they need, and all of those are compiled.
- Where a program may recompute in a way of its own, a call waits for its compile, as under `torch.compile`.
"""

import threading
from collections import deque
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from .._editing.edits import Edits
from .._editing.rewrite import wrap_in_place
from .worker import patch

TOUCHES = (
    "torch._C: _is_fwd_grad_enabled _current_graph_task_id",
    "torch._C: _autograd._top_saved_tensors_default_hooks",
)


class Ran(NamedTuple):
    """How one frame of a call ran."""

    code: CodeType
    variant: Any
    """None if it ran as plain Python."""
    compiled: bool


class _Script:
    """A place in the list of a forward pass's calls, each of which is a list of frames."""

    def __init__(self, calls: list[list[Ran]], position: int, repeats: bool) -> None:
        self.calls, self.position, self.repeats = calls, position, repeats

    def next_call(self) -> list[Ran]:
        if self.position == len(self.calls):
            self.calls.append([])
        self.position += 1
        return self.calls[self.position - 1]


class Reentrant:
    """The two passes of one checkpoint with `use_reentrant`, and of the checkpoints inside it."""

    def __init__(self) -> None:
        self.compiled: bool | None = None
        self.recomputes = False
        """Whether there can be a second pass. There is none in inference."""
        self.variants: list[Any] = []
        """What they have run so far. None stands for plain Python."""

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        outer = thread.reentrant
        try:
            thread.reentrant = self
            result = function(*args)
        finally:
            thread.reentrant = outer
        if outer is not self and torch.is_grad_enabled() and self.variants and self.variants[0]:
            self.variants[0].checkpoint_needs = set(self.variants)
        return result


class _Thread(threading.local):
    reentrant: Reentrant | None = None
    waits = False
    """Whether it is inside `warm_up`."""


thread = _Thread()
_watching = False  # Other programs' checkpoints are left alone.


def begin_watching() -> None:
    global _watching
    _watching = True


class Plan:
    """What the checkpoints round a call demand of it. Make it as the call begins."""

    record: list[Ran] | None = None
    to_repeat: deque[Ran] | None = None

    def __init__(self) -> None:
        both, self.waits = thread.reentrant, thread.waits
        self.reentrant = both if both and both.recomputes else None
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if script := hooks and _script_of(hooks):
            if script.repeats:
                self.to_repeat = deque(script.next_call())
                return
            self.record = script.next_call()
        if both is None:
            # Forward-mode gradients are off in an autograd.Function's forward, and in inference mode.
            in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
            self.waits |= in_function or torch._C._current_graph_task_id() != -1
        self.waits |= bool(hooks and not script)

    def must_be_compiled(self, variant: Any) -> bool:
        """Ask this for each frame, with None on a miss. In a reentrant checkpoint, no means must not."""
        if (both := self.reentrant) is None:
            return self.waits
        if both.compiled is None:  # The first frame decides for all.
            needed = (variant and variant.checkpoint_needs) or [None]
            both.compiled = self.waits or all(each and each.is_ready for each in needed)
        return both.compiled

    def note(self, ran: Ran) -> None:
        if self.to_repeat:
            self.to_repeat.popleft()
        elif self.record is not None:
            self.record.append(ran)
        if self.reentrant is not None:
            self.reentrant.variants.append(ran.variant)


def _script_of(hooks: Any) -> Any:
    return getattr(hooks[0], "_threadsafe_script", None)


@patch.step(
    "torch.utils.checkpoint: _checkpoint_hook.__init__ _recomputation_hook.__init__",
    "torch.utils.checkpoint: CheckpointFunction.forward",
    *TOUCHES,
)
def _checkpoints(edits: Edits, checkpoint: ModuleType) -> None:
    """torch keeps the hooks of the innermost checkpoint on top, so they can carry the script."""

    def forward_hooks(original: Callable[..., None], /, self: Any, frame: Any) -> None:
        original(self, frame)
        if _watching:
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
            script = (hooks and _script_of(hooks)) or _Script([], 0, repeats=False)
            self.pack_hook._threadsafe_script = script
            frame._threadsafe_start = script.calls, script.position

    def recomputing_hooks(
        original: Callable[..., None], /, self: Any, target_frame_ref: Any, gid: Any
    ) -> None:
        original(self, target_frame_ref, gid)
        if start := getattr(target_frame_ref(), "_threadsafe_start", None):
            self.pack_hook._threadsafe_script = _Script(start[0], start[1], repeats=True)

    def forward(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ctx, function, *rest = args
        if not _watching:
            return wrapped(*args, **kwargs)
        both = thread.reentrant or Reentrant()
        both.recomputes |= bool(ctx.next_functions)
        return wrapped(ctx, lambda *inputs: both.run(function, *inputs), *rest, **kwargs)

    wrap_in_place(edits, checkpoint._checkpoint_hook.__init__, forward_hooks)
    wrap_in_place(edits, checkpoint._recomputation_hook.__init__, recomputing_hooks)
    edits.wrap(checkpoint.CheckpointFunction, "forward", forward)
