"""What the fork server loads once, so that each test's process starts warm. Nothing is installed here."""

import contextlib

import pytest  # noqa: F401
import torch
import torch.nn.attention.flex_attention

import torch_threadsafe._check.races  # noqa: F401

with contextlib.suppress(ModuleNotFoundError):  # as on free-threaded Python
    from transformers import LlamaForCausalLM  # noqa: F401

torch.compile(lambda x: x.sin(), backend="aot_eager")(
    torch.ones(2)
)  # no backward: autograd does not survive a fork
torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
torch.compiler.reset()
