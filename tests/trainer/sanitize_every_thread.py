"""``dflash-train`` under torch's stream sanitizer, which by itself watches only the main thread's kernels."""

import os
import sys
import threading

if __name__ == "__main__":
    os.environ["TORCH_CUDA_SANITIZER"] = "1"
    import torch
    from torch.cuda._sanitizer import cuda_sanitizer

    from dflash_train import cli
    from dflash_train.devices import Mark

    run = threading.Thread.run

    def watched(thread):
        torch._C._push_on_torch_dispatch_stack(cuda_sanitizer.dispatch)
        try:
            run(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread.run = watched
    sys.setswitchinterval(1)  # The sanitizer's records have no lock, so let no thread be interrupted in them.
    if sys.argv[1] == "--without-waits":
        del sys.argv[1]
        Mark.hold_stream = lambda mark: None
        # The host's waits would order the streams too, if they came early enough.
        torch.cuda.Event.synchronize = lambda event: None
    sys.exit(cli.main())
