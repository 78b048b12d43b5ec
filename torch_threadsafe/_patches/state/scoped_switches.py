"""`with` blocks that work by setting a global and restoring it.

While one thread is inside, the others are too: their graph breaks are fatal, their graphs get its
annotations, their warm functions recompile for its default device. Overlapping blocks restore each other's
value, which then stays for good. Here each of these globals is a scoped value.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from ..._core.attributes import make_per_thread, make_scoped
from ..._core.slot import as_block, run_as_block, yield_as_block
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import MODULE_GLOBALS, SCOPES, WITH_DYNAMO

patch = Patch(
    "scoped_switches",
    "error_on_graph_break, FX annotations and similar blocks cover only their own work",
    uses=SCOPES + MODULE_GLOBALS,
)


def _switch(name: str, module_name: str, global_name: str, manager: str, *also: str) -> None:
    """A global that one `@contextmanager` of the same module sets and restores."""

    @patch.step(f"{module_name}: {global_name} {manager}.__wrapped__", *also, name=name)
    def apply(edits: Edits, module: ModuleType) -> None:
        make_scoped(edits, module, global_name)
        wrap_in_place(edits, getattr(module, manager).__wrapped__, as_block)


_CHECKPOINT, _LAZY, _TRACEBACK = "torch.utils.checkpoint", "torch.fx._lazy_graph_module", "torch.fx.traceback"
_switch("checkpoint_debug", _CHECKPOINT, "_checkpoint_debug_enabled", "set_checkpoint_debug_enabled")
_switch("checkpoint_early_stop", _CHECKPOINT, "_enable_checkpoint_early_stop", "set_checkpoint_early_stop")
_switch("lazy_graphs", _LAZY, "_use_lazy_graph_module_flag", "_use_lazy_graph_module", WITH_DYNAMO)
_switch(
    "no_lazy_graphs",
    _LAZY,
    "_force_skip_lazy_graph_module_flag",
    "_force_skip_lazy_graph_module",
    WITH_DYNAMO,
)
_switch("replay_node", _TRACEBACK, "current_replay_node", "set_current_replay_node", WITH_DYNAMO)
_switch("sequence_numbers", _TRACEBACK, "_should_preserve_node_meta", "_preserve_node_seq_nr", WITH_DYNAMO)


@patch.step(
    f"{_TRACEBACK}: current_meta should_preserve_node_meta",
    f"{_TRACEBACK}: annotate.__wrapped__ preserve_node_meta.__wrapped__",
)
def _annotations(edits: Edits, traceback: ModuleType) -> None:
    hot = ["_get_current_annotation"]  # a guard
    meta, _ = make_scoped(edits, traceback, "current_meta", "should_preserve_node_meta", hot=hot)

    def with_own_meta(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        # The dict and its annotations are changed in place, so the block needs copies.
        own = {key: value.copy() if key == "custom" else value for key, value in meta.get().copy().items()}
        return yield_as_block(original(**arguments), {meta: own})

    for manager in (traceback.annotate, traceback.preserve_node_meta):
        wrap_in_place(edits, manager.__wrapped__, with_own_meta)


def _dynamo_switch(name: str, global_name: str, manager: str, **releases: str) -> None:
    @patch.step(
        f"torch._dynamo.utils: {global_name}", f"torch._dynamo.decorators: {manager}", name=name, **releases
    )
    def apply(edits: Edits, utils: ModuleType, decorators: ModuleType) -> None:
        settings = make_scoped(edits, utils, global_name)
        run_as_block(edits, getattr(decorators, manager), *settings)


_dynamo_switch("graph_breaks", "_error_on_graph_break", "ErrorOnGraphBreakDecoratorContextManager")
_dynamo_switch("cudagraph_override", "_cudagraph_override", "CudagraphOverrideContextManager", since="2.14")


@patch.step("torch.utils._device: CURRENT_DEVICE")
def _default_device(edits: Edits, device: ModuleType) -> None:
    # torch keeps the default device itself per thread. This global mirrors it for Dynamo's guard.
    make_per_thread(edits, device, {"CURRENT_DEVICE": None})


@patch.step(
    "torch._dynamo.guards: GuardBuilder.DEFAULT_DEVICE GuardBuilder.get_guard_manager get_verbose_code_parts",
    needs=[_default_device],
)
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
