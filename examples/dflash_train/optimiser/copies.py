"""A run's check on itself: every copy of the weights, in every process, equals its master.

A copy that misses its updates gives no other sign. The loss still falls, and the drafter that is saved is not
the one that was measured.
"""

import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from dflash_train.devices.processes import World

Copy = tuple[torch.device, Mapping[str, Tensor]]


def find_stale(masters: Mapping[str, Tensor], copies: Iterable[Copy], world: World) -> str | None:
    """Say which tensor on which device is wrong, if any. All processes call it, and get the same answer."""
    complaint = _stale_copy(masters, copies)
    if world.size == 1:
        return complaint
    checksums = {name: zlib.crc32(master.cpu().numpy().data) for name, master in masters.items()}
    reports = world.gather((complaint, checksums))
    for rank, (complaint, checksums) in enumerate(reports):
        if complaint:
            return f"in process {rank}, {complaint}"
        for name, checksum in checksums.items():
            if checksum != reports[0][1][name]:
                return f"the master of {name} in process {rank} differs from that in process 0"
    return None


def _stale_copy(masters: Mapping[str, Tensor], copies: Iterable[Copy]) -> str | None:
    for device, weights in copies:
        for name, copy in weights.items():
            # By way of the host, if need be: the link that the updates take is what is being checked.
            expected = masters[name].to(copy.dtype)
            expected = expected if expected.device == copy.device else expected.cpu().to(copy.device)
            if wrong := int(((copy != expected) & ~(copy.isnan() & expected.isnan())).sum()):
                return f"the copy of {name} on {device} differs from its master in {wrong:,} values"
    return None
