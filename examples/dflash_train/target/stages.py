"""A target whose layers are shared out over several devices, for ``cuda:0+cuda:1``.

The first device keeps all but the later stages' layers, and runs the model's own loop. A layer elsewhere
fetches its inputs, and sends its output back if that is tapped or the last. So to the rest of the trainer
this is a target on the first device, and a pass has ended everywhere once it has ended there.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dflash_train.config import RunConfig
from dflash_train.devices import moved, upload
from dflash_train.devices.memory import is_out_of_memory
from dflash_train.devices.placement import chain_name
from dflash_train.errors import UserError
from dflash_train.target.loading import decoder_layers
from dflash_train.target.tapping import TappedTarget, agree, copy_to


def bytes_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in _tensors(module))


def share_out(sizes: Sequence[int], others: int, stages: int) -> list[range]:
    """Runs of at least one layer each, of about equal size. The first stage also holds `others`."""
    before = list(accumulate(sizes, initial=others))
    cuts = [0]
    for stage in range(1, stages):
        allowed = range(cuts[-1] + 1, len(sizes) - (stages - stage) + 1)
        cuts.append(min((abs(before[cut] * stages - before[-1] * stage), cut) for cut in allowed)[1])
    return [range(start, stop) for start, stop in pairwise([*cuts, len(sizes)])]


def _tensors(module: nn.Module) -> Iterable[Tensor]:
    return chain(module.parameters(), module.buffers())


def _sent(value: Any, device: torch.device) -> Any:
    """Lists and dicts stay as they are, since layers may share state by writing to one."""
    if type(value) is tuple:
        return tuple(_sent(item, device) for item in value)
    return moved(value, device) if isinstance(value, Tensor) and value.device != device else value


def _run_on(
    device: torch.device,
    reply_to: torch.device | None,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Triton launches its kernels on the current device, wherever their tensors are.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        output = forward(*_sent(args, device), **{key: _sent(item, device) for key, item in kwargs.items()})
    return output if reply_to is None else _sent(output, reply_to)


def _run_a_copy(layer: nn.Module, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    return copy_to(layer, device).forward(*args, **kwargs)


class SplitTarget(TappedTarget):
    """It is not compiled, packed or recorded: a CUDA graph cannot span devices."""

    def __init__(
        self, decoder: nn.Module, taps: Sequence[int], devices: Sequence[torch.device], run: RunConfig
    ) -> None:
        originals = [layer for layer in decoder_layers(decoder) if not isinstance(layer, nn.Identity)]
        sizes = list(map(bytes_of, originals))
        #: The layers on each device.
        self.stages = dict(
            zip(devices, share_out(sizes, bytes_of(decoder) - sum(sizes), len(devices)), strict=True)
        )
        away = {index: device for device in devices[1:] for index in self.stages[device]}
        elsewhere = {id(tensor): away[index] for index in away for tensor in _tensors(originals[index])}
        plain = replace(run.runtime, target_compile=False, target_packing=False, target_graphs=False)
        super().__init__(decoder, taps, devices[0], replace(run, runtime=plain), elsewhere)
        self.devices = tuple(devices)

        # What the whole target gives: all of it runs on the first device, which borrows a layer at a time.
        layers, (trial, _) = decoder_layers(self._decoder), self._trial_documents(run.data.max_length)
        forwards = {index: layers[index].forward for index in away}
        for index in away:
            layers[index].forward = partial(_run_a_copy, originals[index], self.device)
        expected = self.states(upload(trial, self.device))

        for index, device in away.items():
            replies = index in taps or index == len(originals) - 1
            layers[index].forward = partial(
                _run_on, device, self.device if replies else None, forwards[index]
            )
        self._check(upload(trial, self.device), expected)

    def _check(self, trial: Tensor, expected: Tensor) -> None:
        refusal = f"this target cannot be split over {chain_name(self.devices)}"
        try:
            found = self.states(trial)
        except (RuntimeError, ValueError) as error:  # As from a tensor that reached a layer in another way.
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{refusal} ({cause})") from error
        # Each tap apart, since a later one can be far larger than the rest.
        by_tap = (states.split(self._embedding.shape[1], dim=1) for states in (found, expected))
        if not all(map(agree, *by_tap)):
            raise UserError(f"{refusal}: it then gives other states than on {self.device} alone")
