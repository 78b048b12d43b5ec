"""`cudnn.flags()`, `detect_anomaly()` and their like save a C++ global, set it and restore it.

The setting reaches every thread. And if blocks do not end in the reverse of the order in which they began,
the first to end takes the setting away from the second, which then restores the first one's for good.

Here the backends' blocks cover only their own work: see `divided_flags.py`. The other settings are read all
over torch, so they stay process-wide. For those, a block that ends early leaves its restoring to the end of
the blocks that began after it, so torch always sees them nested.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._errors import ThreadSafetyWarning
from ..._patch import Patch
from ..groundwork import LOCK
from . import divided_flags
from .operators import DISPATCHER

patch = Patch(
    "backend_flags",
    "a backend's flags() block covers its own work, and overlapping anomaly blocks end properly",
    uses=LOCK,
)


class _Level:
    def __init__(self, wanted: object, restore: Callable[[], object]) -> None:
        self.wanted, self.restore = wanted, restore
        self.threads = [threading.get_ident()]  # one for each open block


class _Nest:
    """The blocks on one setting, outermost first. Protected by the lock on scopes."""

    def __init__(self, name: str) -> None:
        self._name, self.levels = name, list[_Level]()

    def is_anothers(self) -> bool:
        """Whether the setting is that of another thread's block."""
        return bool(self.levels) and threading.get_ident() not in self.levels[-1].threads

    def enter(self, wanted: object, begin: Callable[[], Callable[[], object]]) -> Callable[[], None]:
        """`begin` makes the setting and returns what restores it. This returns what ends the block."""
        thread = threading.get_ident()
        with context.lock:
            foreign = self.is_anothers()
            joins = foreign and self.levels[-1].wanted == wanted
            if joins:  # or blocks that always overlap would pile up
                (level := self.levels[-1]).threads.append(thread)
            else:
                self.levels.append(level := _Level(wanted, begin()))
        if foreign and not joins:
            warnings.warn(
                f"Threads are in {self._name} blocks with different settings. torch keeps one for the "
                "process, so all of them get the newest until its block ends.",
                ThreadSafetyWarning,
                stacklevel=1,
            )
        return functools.partial(self._leave, level, thread)

    def _leave(self, level: _Level, thread: int) -> None:
        with context.lock:
            level.threads.remove(thread)
            while self.levels and not self.levels[-1].threads:
                self.levels.pop().restore()


def _nest_generator(edits: Edits, manager: Any) -> None:
    nest = _Nest(f"{manager.__module__}.{manager.__name__}()")

    def nested(original: Callable[..., Iterator[None]], arguments: dict[str, Any]) -> Iterator[None]:
        def begin() -> Callable[[], object]:
            (block := contextmanager(original)(**arguments)).__enter__()
            return functools.partial(block.__exit__, None, None, None)

        leave = nest.enter(arguments, begin)
        try:
            yield
        finally:
            leave()

    def flags(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        return original(**arguments) if torch.compiler.is_dynamo_compiling() else nested(original, arguments)

    wrap_in_place(edits, manager.__wrapped__, flags)


def _divide(edits: Edits, backend: Any) -> None:
    own = (divided_flags.flags_of(backend),)

    def divided(original: Callable[..., Iterator[None]], arguments: dict[str, Any]) -> Iterator[None]:
        precisions = {arguments.get("fp32_precision"), getattr(backend, "fp32_precision", None)}
        guarded = not precisions <= {None, "none"}  # cuBLAS inherits its own from these
        operators: tuple[str, ...] = divided_flags.LAYERS
        if guarded or backend is torch.backends.mkldnn:
            operators += divided_flags.PRODUCTS
        with divided_flags.block(contextmanager(original)(**arguments), own, operators, guarded=guarded):
            yield

    def flags(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        return original(**arguments) if torch.compiler.is_dynamo_compiling() else divided(original, arguments)

    wrap_in_place(edits, backend.flags.__wrapped__, flags)


_BACKENDS = ("cudnn", "mkldnn", "nnpack", "miopen")


@patch.step(
    "torch.backends: flags.__wrapped__ set_flags opt_einsum.flags.__wrapped__",
    *(f"torch.backends.{name}: flags.__wrapped__ set_flags" for name in _BACKENDS),
    "torch._C: _get_nnpack_enabled _get_fp32_precision_getter _set_fp32_precision_setter",
    "torch._C: _get_float32_matmul_precision _set_float32_matmul_precision _dispatch_has_kernel",
    *DISPATCHER,
)
def flags(edits: Edits) -> None:
    for backend in (torch.backends, *(getattr(torch.backends, name) for name in _BACKENDS)):
        _divide(edits, backend)
    _nest_generator(edits, torch.backends.opt_einsum.flags)


@patch.step("torch.jit._fuser: fuser.__wrapped__")
def _fuser(edits: Edits, fuser: ModuleType) -> None:
    _nest_generator(edits, fuser.fuser)


def _nest_class(edits: Edits, cls: Any, begin: Callable[[Any], Callable[[], None]]) -> None:
    """Make `begin(self)` the `__enter__` of `cls`, and what it returns the `__exit__`."""
    enter, leave = cls.__enter__, cls.__exit__
    leaves: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return enter(self)
        return leaves.setdefault(self, []).append(begin(self))

    @functools.wraps(leave)
    def __exit__(self: Any, *exception: object) -> Any:
        if torch.compiler.is_dynamo_compiling() or not leaves.get(self):  # or it was entered before install()
            return leave(self, *exception)
        return leaves[self].pop()()

    edits.replace(cls, "__enter__", __enter__)
    edits.replace(cls, "__exit__", __exit__)


@patch.step("torch.sparse: check_sparse_tensor_invariants.__enter__ check_sparse_tensor_invariants.__exit__")
def _sparse_checks(edits: Edits, sparse: ModuleType) -> None:
    cls, nest = sparse.check_sparse_tensor_invariants, _Nest("check_sparse_tensor_invariants()")
    enter, leave = cls.__enter__, cls.__exit__

    def begin(manager: Any) -> Callable[[], object]:
        enter(manager)
        return functools.partial(leave, manager, None, None, None)

    _nest_class(edits, cls, lambda manager: nest.enter(manager.state, functools.partial(begin, manager)))


@patch.step("torch.autograd.anomaly_mode: detect_anomaly set_detect_anomaly")
def _anomaly_mode(edits: Edits, anomaly: ModuleType) -> None:
    """Both classes save the mode as they are constructed, when it may be that of another thread's block."""
    nest = _Nest("anomaly detection")

    def construct(original: Callable[..., None], /, self: Any, **arguments: Any) -> None:
        with context.lock:
            original(self, **arguments)
            self._wanted = arguments.get("mode", True), arguments["check_nan"]
            if nest.is_anothers():
                self.prev, self.prev_check_nan = nest.levels[0].restore.args  # type: ignore[attr-defined]

    def begin(manager: Any) -> Callable[[], object]:
        before = nest.levels[-1].wanted if nest.is_anothers() else (manager.prev, manager.prev_check_nan)
        torch.set_anomaly_enabled(*manager._wanted)
        return functools.partial(torch.set_anomaly_enabled, *before)  # type: ignore[misc]

    for cls in (anomaly.detect_anomaly, anomaly.set_detect_anomaly):
        wrap_in_place(edits, cls.__init__, construct, rare=True)
        _nest_class(
            edits, cls, lambda manager: nest.enter(manager._wanted, functools.partial(begin, manager))
        )
