"""The autotuners of Triton and Inductor."""

from . import inductor_autotuner, linalg, triton_autotuner, triton_jit
