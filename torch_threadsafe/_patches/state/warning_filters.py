"""Compiles, exports and CUDA graph recordings run in `warnings.catch_warnings()`.

That swaps the process's filters for a copy, and swaps them back. A filter that another thread adds meanwhile
is lost. If that thread is in such a block too, and the two do not nest, one's filters stay for good. Here
what unrelated threads do to the copy is done to the original too.
"""

import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core import context
from ..._core.compile_lock import compile_lock
from ..._core.context import Block, here
from ..._core.locks import is_held
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import NotNeeded, Patch
from ..cuda_graphs.turns import recording
from ..groundwork import LOCK

patch = Patch("warning_filters", "a compile does not drop another thread's warning filter", uses=LOCK)


class _Copy(list[Any]):
    """The filters during one of torch's blocks. It stays a list, for the C code that reads it."""

    def __init__(self, original: list[Any]) -> None:
        super().__init__(original)
        self.original, self.block = original, Block()
        self.heirs: list[list[Any]] = []
        """The copies of blocks that have ended inside this one."""

    def end(self) -> None:
        """Another thread's block may have saved this list, and put it back later."""
        self.block.end()
        for each in (self, *self.heirs):
            list.__setitem__(each, slice(None), self.original)
        if isinstance(self.original, _Copy) and self.original.block.is_open:
            self.original.heirs += [self, *self.heirs]


def _passing_on(name: str) -> Callable[..., None]:
    def change(self: _Copy, *args: Any) -> None:
        if self.block not in here().in_force() and (name != "remove" or args[0] in self.original):
            getattr(self.original, name)(*args)
        getattr(list, name)(self, *args)

    return change


for _name in ("insert", "append", "remove", "__setitem__", "__delitem__"):  # all that `warnings` uses
    setattr(_Copy, _name, _passing_on(_name))


class _Warnings:
    """Stands for the `warnings` module, for one block. That assigns `filters` as it begins and as it ends."""

    def __init__(self, module: Any, records: bool) -> None:
        vars(self).update(_module=module, _records=records, _copy=None, _is_overtaken=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        module, copy = self._module, self._copy
        if name != "filters":  # the functions that show a warning
            if self._records or not self._is_overtaken:
                setattr(module, name, value)
        elif copy is None:
            module.filters = vars(self)["_copy"] = _Copy(module.filters)
        else:
            if module.filters is copy:
                module.filters = copy.original
            else:  # Another thread's block has begun or ended meanwhile, and what it has left stays.
                vars(self)["_is_overtaken"] = True
            copy.end()


@patch.step("warnings: catch_warnings.__enter__")
def _blocks(edits: Edits, module: ModuleType) -> None:
    if getattr(sys.flags, "context_aware_warnings", False):
        raise NotNeeded("this Python keeps a block's filters in a context variable")

    def enter(original: Callable[..., Any], /, self: Any) -> Any:
        if (compile_lock.held() or is_held(recording)) and self._module is module and context.is_threaded():
            self._module = _Warnings(module, self._record)
        return original(self)

    wrap_in_place(edits, module.catch_warnings.__enter__, enter)


@patch.step("torch.export._unlift: _unlift_inputs_as_getattr", needs=[_blocks])
def _exported_module(edits: Edits, unlift: ModuleType) -> None:
    """`ExportedProgram.module()` takes no lock."""

    def block() -> Any:
        return warnings.catch_warnings(module=_Warnings(warnings, records=False))  # type: ignore[call-overload]

    redirect(edits, unlift._unlift_inputs_as_getattr, {"warnings.catch_warnings": block})
