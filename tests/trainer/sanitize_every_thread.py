"""``dflash-train`` under torch's stream sanitizer, which by itself watches only the main thread's kernels."""

import itertools
import os
import sys
import threading


def number_launches_by_thread(handler):
    """Keep the sanitizer's `handler` from giving one launch two numbers.

    It numbers a launch, notes that as how far the stream has come, takes a stack trace, and reads its counter
    again to stamp the access. The trace calls os.stat, which lets other threads launch. The access then seems
    to come after the event that its thread records next, and whoever waits for that event seems to race.
    """
    counter, own = itertools.count(handler.seq_num + 1), threading.local()

    class Numbered(type(handler)):
        seq_num = property(
            lambda self: getattr(own, "number", 0), lambda self, _: setattr(own, "number", next(counter))
        )

    handler.__class__ = Numbered


if __name__ == "__main__":
    os.environ["TORCH_CUDA_SANITIZER"] = "1"
    import torch
    from torch.cuda._sanitizer import cuda_sanitizer

    from dflash_train import cli
    from dflash_train.devices import Mark

    number_launches_by_thread(cuda_sanitizer.dispatch.event_handler)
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
