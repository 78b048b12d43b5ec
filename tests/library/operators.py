"""Calls every operator on torch's own OpInfo samples, in a dtype block and beside an idle thread."""

import hashlib
import itertools
import os
import random
import threading
import warnings

import numpy
import torch
from torch.utils._pytree import tree_leaves

import torch_threadsafe
from torch_threadsafe._check.eager_races import default_dtype

SAMPLES = int(os.environ.get("TORCH_THREADSAFE_TEST_SAMPLES", 1))
"""For each operator, dtype of its inputs and default dtype."""
INPUTS = (torch.int64, torch.bool, torch.float32, torch.complex64)
DEFAULTS = (torch.bfloat16, torch.float64)
# Their results hold whatever was in memory.
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")


def load():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def describe(value, with_data):
    if not isinstance(value, torch.Tensor):
        return repr(value) if isinstance(value, int | float | complex | str | None) else type(value).__name__
    if not with_data:
        return str(value.dtype), tuple(value.shape)
    dense = value.detach().to_dense().resolve_conj().resolve_neg().flatten()
    data = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(torch.uint8).numpy()
    return str(value.dtype), tuple(value.shape), hashlib.sha1(data).hexdigest()[:12]


def seed():
    random.seed(0), numpy.random.seed(0), torch.default_generator.manual_seed(0)


def samples(operator, dtype):
    """Made afresh for each block, since a call can change them."""
    seed()
    return list(itertools.islice(operator.sample_inputs("cpu", dtype), SAMPLES))


def outcome(operator, sample, block):
    seed()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with block:
                result = operator(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:
            result = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    values = [describe(leaf, not operator.name.startswith(UNINITIALISED)) for leaf in tree_leaves(result)]
    return values, [(str(each.message), each.filename, each.lineno) for each in caught]


def what_samples_give(installed):
    """In a block that is written by hand, with the warnings. Then in `scoped()`, which can move those."""
    if installed:
        torch_threadsafe.install()
    threading.Thread(target=threading.Event().wait, args=(3600,), daemon=True).start()
    torch.set_warn_always(True)
    warnings.simplefilter("ignore")
    scoped = (lambda dtype: torch_threadsafe.scoped(default_dtype=dtype)) if installed else default_dtype
    for kind, block in (("by hand", default_dtype), ("scoped", scoped)):
        for operator, dtype, default in itertools.product(load(), INPUTS, DEFAULTS):
            for number, sample in enumerate(samples(operator, dtype) if dtype in operator.dtypes else ()):
                values, warned = outcome(operator, sample, block(default))
                where = f"{operator.full_name}, sample {number} of {dtype}, {kind} {default}"
                yield where, values, warned if kind == "by hand" else None
