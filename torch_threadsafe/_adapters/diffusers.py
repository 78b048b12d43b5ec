"""While diffusers loads a model it changes the default dtype and switches torch's init functions off.

Other threads then build half-precision or uninitialised models, and loads that overlap leave the process
that way for good. Here both changes cover only the load.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._core.attributes import own_block, own_setattr
from .._editing.edits import Edits
from .._editing.rewrite import wrap_in_place
from .._patches.state.hand_swaps import default_dtype, dtype_block, patch

_MODELING = "diffusers.models.modeling_utils"


@patch.step(f"{_MODELING}: no_init_weights.__wrapped__")
def _diffusers_init(edits: Edits, modeling: ModuleType) -> None:
    own_block(edits, modeling.no_init_weights, {"setattr": own_setattr})


@patch.step(f"{_MODELING}: ModelMixin.from_pretrained.__wrapped__", needs=[default_dtype])
def _diffusers_dtype(edits: Edits, modeling: ModuleType) -> None:
    def load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with dtype_block():
            return original(*args, **kwargs)

    wrap_in_place(edits, modeling.ModelMixin.from_pretrained.__wrapped__, load)
