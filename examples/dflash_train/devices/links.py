"""A test of the links between devices. A broken one can deliver wrong data, and no error."""

from collections.abc import Callable
from itertools import permutations, product

import torch
from torch import Tensor

from dflash_train.devices.placement import Placement
from dflash_train.devices.processes import World
from dflash_train.devices.streams import transfer
from dflash_train.errors import UserError

_VALUES = 1 << 20
_ADVICE = (
    "so nothing can be trained over that link. Between GPUs, peer-to-peer copies with the IOMMU or PCIe ACS "
    "on are the usual cause"
)


def check_links(placement: Placement, world: World, hand_over: Callable[[Tensor, Tensor], None]) -> None:
    """Send a pattern over each link that the run will use, by the same calls, and compare it on the host."""
    targets, drafters = (list(dict.fromkeys(role)) for role in (placement.targets, placement.drafters))
    links = [(*pair, hand_over) for pair in product(targets, drafters)]
    links += [(*pair, transfer) for pair in permutations(drafters, 2)]
    stages = (pair for chain in placement.chains for pair in permutations(chain, 2))
    links += [(*pair, transfer) for pair in dict.fromkeys(stages)]
    # Whole numbers, which add up exactly. Each link gets others, so that no memory holds them already.
    pattern = torch.randint(1, 1 << 12, (_VALUES,), generator=torch.Generator().manual_seed(0)).float()
    for number, (source, destination, send) in enumerate(links):
        sent, arrived = pattern + number, torch.zeros(_VALUES, device=destination)
        send(sent.to(source, copy=True), arrived)
        if wrong := int((arrived.cpu() != sent).sum()):
            raise UserError(
                f"a copy from {source} to {destination} got {wrong:,} of {_VALUES:,} values wrong, {_ADVICE}"
            )
    if not torch.equal(world.sum(pattern.to(drafters[0], copy=True)).cpu(), pattern * world.size):
        raise UserError(
            f"a sum over the processes is wrong on {drafters[0]} of process {world.rank}, {_ADVICE}"
        )
