"""Dynamo's compile lock is a bare RLock, and its holder can wait for a thread that waits for it.

On a GPU: a thread traces `flex_attention`, which runs a backward pass on fake tensors and so waits for
autograd's device thread, while that thread waits for the lock to compile another thread's backward graph.
With imports: a module compiles something at import while a compile needs that module. Both hang for good.
`CompileLock` wraps the same RLock, breaks both cycles and reports long waits.
"""

from types import ModuleType

from ..._patch import Patch
from ..._primitives.edits import Edits
from ..._primitives.lock import compile_lock
from ..groundwork import LOCK
from ..groundwork.dynamo_support import share_lock

patch = Patch(
    "compile_lock", "the compile lock cannot deadlock with autograd's threads or with an import", uses=LOCK
)


@patch.step("torch._dynamo.convert_frame: compile_lock", needs=[share_lock])
def _replace(edits: Edits, convert_frame: ModuleType) -> None:
    edits.replace(convert_frame, "compile_lock", compile_lock)
