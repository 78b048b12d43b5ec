"""On a CUDA build without a GPU, a thread that uses fake tensors registers a stand-in CUDA device.

The stand-in lives in that thread's storage. Once the thread has ended, the next compile dies of a
segmentation fault. Here it is registered once, on a thread that lives on.
"""

import threading
from collections.abc import Callable

import torch

from ..._core.locks import new_lock
from ..._editing.edits import Edits
from ..._patch import NotNeeded, Patch

patch = Patch("device_guard", "compiling still works after a thread that compiled has ended")

_lock = new_lock()  # a leaf
_registered = threading.Event()


@patch.step("torch._C: _ensureCUDADeviceGuardSet")
def _lasting_thread(edits: Edits) -> None:
    if not torch.backends.cuda.is_built():
        raise NotNeeded("this torch is built without CUDA")
    register = torch._C._ensureCUDADeviceGuardSet

    def ensure_registered() -> None:
        with _lock:
            if _registered.is_set():
                return
            if threading.current_thread() is threading.main_thread() or torch.cuda.is_available():
                register()
                _registered.set()
            else:
                threading.Thread(target=_keep, args=(register,), name="torch_threadsafe", daemon=True).start()
                _registered.wait()

    edits.replace(torch._C, "_ensureCUDADeviceGuardSet", ensure_registered)


def _keep(register: Callable[[], None]) -> None:
    try:
        register()
    finally:
        _registered.set()
    threading.Event().wait()
