"""`init_empty_weights()` and `init_on_device()` replace `nn.Module.register_parameter` for the process.

Other threads then build models with meta weights, and blocks that overlap leave it so for good. Here the
replacement covers only its block.
"""

from types import ModuleType

from .._editing.edits import Edits
from .._patches.state.hand_swaps import own_registration, patch


@patch.step("accelerate.big_modeling: init_on_device.__wrapped__")
def _accelerate(edits: Edits, big_modeling: ModuleType) -> None:
    own_registration(edits, big_modeling.init_on_device.__wrapped__)
