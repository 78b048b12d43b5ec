"""torch loads its CUDA linear algebra at the first call that needs it, and allows only one such call.

Of several threads that make their first `torch.linalg` call together, the others fail with "lazy wrapper
should be called at most once". Loading the library replaces those wrappers. Here that happens as CUDA starts.
"""

import ctypes
from pathlib import Path
from types import ModuleType

import torch

from ..._editing.edits import Edits
from ..._patch import NotNeeded, Patch

patch = Patch("cuda_linalg", "several threads can make the first CUDA torch.linalg call")


@patch.step("torch.cuda: _queued_calls is_initialized")
def _load_with_cuda(edits: Edits, cuda: ModuleType) -> None:
    library = Path(torch.__file__).parent / "lib" / "libtorch_cuda_linalg.so"
    if not library.exists():
        raise NotNeeded("this torch has no CUDA linear algebra to load later")
    entry = lambda: ctypes.CDLL(str(library)), ["torch_threadsafe.install()"]  # a call, and who queued it
    cuda._queued_calls.append(entry)
    edits.on_undo(lambda: cuda._queued_calls.remove(entry))
    if cuda.is_initialized():
        entry[0]()
