"""The autotuners of Triton and Inductor."""

from . import inductor_autotuner, triton_autotuner
