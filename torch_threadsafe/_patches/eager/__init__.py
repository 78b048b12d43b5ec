"""State that eager code shares: autograd, modules, decorators, loading and first uses."""

from . import (
    first_use,
    forward_ad,
    functional_call,
    gradient_mutex,
    loading,
    measuring,
    parametrize,
    shared_managers,
)
