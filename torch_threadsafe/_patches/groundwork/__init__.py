"""Steps that connect the core to Python and to torch. A patch lists the groups that it uses."""

from . import dynamo_support, handover, module_views

OUR_FRAMES = (dynamo_support.skip_our_frames,)
"""For code of ours that can run inside a compiled call."""

PER_THREAD = (*OUR_FRAMES, handover.autograd)
"""For per-thread values."""

SCOPES = (*PER_THREAD, handover.threads, handover.executors, handover.thread_pools, handover.queues)
"""For slots."""

LOCK = (*SCOPES, dynamo_support.share_lock)
"""For the compile lock, which its holder lends to the work that it hands over."""

VIEWS = (*LOCK, module_views.in_dynamo)
"""For the tensors that torch puts into a module for a while."""

MODULE_GLOBALS = (dynamo_support.accept_imported_modules, dynamo_support.accept_sourceless_modules)
"""For a slot in the place of a module's global."""

WITH_DYNAMO = "torch._dynamo"
"""Among what a step touches: its code is only ever run once Dynamo is loaded, so `install()` need not pay."""
