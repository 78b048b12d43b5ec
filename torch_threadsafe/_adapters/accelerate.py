"""accelerate races as it builds a model, and when threads share one that is offloaded.

- `init_empty_weights()` and `init_on_device()` replace `nn.Module.register_parameter` for the process. Other
  threads then build models with meta weights, and blocks that overlap leave it so for good. Here the
  replacement covers only its block.
- A hook drops a layer's weights after each forward, also under another thread's: "Tensor on device meta is
  not on the expected device". Here the last thread to leave the layer drops them.
"""

from types import ModuleType

from .._editing.edits import Edits
from .._patch import Patch
from .._patches.groundwork import OUR_FRAMES
from .._patches.state.hand_swaps import own_registration, patch
from ._common import last_caller_restores

sharing = Patch("accelerate_sharing", "threads can share an offloaded model", uses=OUR_FRAMES)


@patch.step("accelerate.big_modeling: init_on_device.__wrapped__")
def _accelerate(edits: Edits, big_modeling: ModuleType) -> None:
    own_registration(edits, big_modeling.init_on_device.__wrapped__)


@sharing.step("accelerate.hooks: AlignDevicesHook.post_forward LayerwiseCastingHook.post_forward")
def _hooks(edits: Edits, hooks: ModuleType) -> None:
    last_caller_restores(edits, hooks.AlignDevicesHook, only_casts=False)
    last_caller_restores(edits, hooks.LayerwiseCastingHook, only_casts=True)
