"""`with` blocks that work by setting a global and restoring it.

While one thread is inside, the others are too: their graph breaks are fatal, their graphs get its
annotations, their warm functions recompile for its default device. Overlapping blocks restore each other's
value, which then stays for good. Here a block applies to its own thread.
"""

from types import ModuleType
from typing import Any

import torch

from .._patch import Patch
from .._primitives.edits import Edits
from .._primitives.module_globals import make_per_thread

patch = Patch("scoped_switches", "error_on_graph_break, FX annotations and similar blocks are per thread")


def _switches(module_name: str, **defaults: Any) -> None:
    patch.step(module_name)(lambda edits, module: make_per_thread(edits, module, defaults))


_switches(
    "torch.fx.traceback",
    current_meta=dict,
    current_replay_node=None,
    should_preserve_node_meta=False,
    _should_preserve_node_meta=False,
)
_switches(
    "torch.fx._lazy_graph_module", _use_lazy_graph_module_flag=False, _force_skip_lazy_graph_module_flag=False
)
_switches("torch.utils.checkpoint", _checkpoint_debug_enabled=None, _enable_checkpoint_early_stop=None)


@patch.step("torch._dynamo.utils")
def _dynamo_switches(edits: Edits, utils: ModuleType) -> None:
    newer = {"_cudagraph_override": None} if hasattr(utils, "_cudagraph_override") else {}
    make_per_thread(edits, utils, {"_error_on_graph_break": False} | newer)


@patch.step("torch.utils._device")
def _default_device(edits: Edits, device: ModuleType) -> None:
    # The default device itself is per thread already. This global mirrors it for Dynamo's guard.
    make_per_thread(edits, device, {"CURRENT_DEVICE": None})


@patch.step("torch._dynamo.guards")
def _default_device_guard(edits: Edits, guards: ModuleType) -> None:
    """torch's guard reads the mirror from the module's dict, past the property, so add one that does not.

    Only graphs traced under a default device need it: the guard on function modes tells the others apart.
    """

    def add_guard(wrapped: Any, builder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapped(*args, **kwargs)
        guard, device = args[0], builder.check_fn_manager.output_graph.current_device
        if device is not None:
            builder.get_guard_manager(guard).add_lambda_guard(
                lambda _: device == torch.utils._device.CURRENT_DEVICE,
                guards.get_verbose_code_parts(f"utils_device.CURRENT_DEVICE == {device!r}", guard),
                guard.user_stack,
            )

    edits.wrap(guards.GuardBuilder, "DEFAULT_DEVICE", add_guard)
