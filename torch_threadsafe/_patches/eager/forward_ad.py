"""Forward-mode AD has one level for the whole process, in C++.

A second thread's `jvp`, `jacfwd` or `dual_level` raises "Nested forward mode AD is not supported", or takes
the first thread's level for its own and returns zero tangents once that has ended. Here they take turns.
"""

from types import ModuleType

from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES
from .sole_use import SoleUse

patch = Patch("forward_ad", "threads take turns with forward-mode AD", uses=SCOPES)


@patch.step(
    "torch.autograd.forward_ad: enter_dual_level exit_dual_level",
    "torch._functorch.eager_transforms: enter_jvp_nesting exit_jvp_nesting",
)
def _turns(edits: Edits, forward_ad: ModuleType, transforms: ModuleType) -> None:
    level = SoleUse()
    for function in (forward_ad.enter_dual_level, transforms.enter_jvp_nesting):
        wrap_in_place(edits, function, level.enter)
    for function in (forward_ad.exit_dual_level, transforms.exit_jvp_nesting):
        wrap_in_place(edits, function, level.leave)
