"""The streams, events and copies that keep the host from waiting for a device."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import permutations
from time import monotonic, perf_counter, sleep
from typing import Any

import numpy.typing as npt
import torch

_SHORTEST_NAP, _LONGEST_NAP = 2e-4, 1e-2


def upload(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def transfer(source: torch.Tensor, destination: torch.Tensor) -> None:
    """Copy on the current streams. The host waits only if the destination is its own memory."""
    if destination.is_cuda and not source.is_cuda:
        source = source.to(destination.dtype).pin_memory()
    destination.copy_(source, non_blocking=destination.is_cuda)


def moved(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of `source` on `device`, made by `transfer`."""
    destination = torch.empty_like(source, device=device)
    transfer(source, destination)
    return destination


def frozen_on(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor that never changes, on `device`. It is shared if it is there already, which no cpu:N is."""
    return tensor.to(device, dtype, copy=tensor.device != device)


class Mark:
    """A point in the work that is queued on a device's current stream. On a CPU it has been reached."""

    def __init__(self, device: torch.device) -> None:
        self._time = perf_counter()
        self._device = device
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def hold_stream(self) -> None:
        """Make the device's current stream, but not the host, wait for this point."""
        if self._event is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)

    def hold_host(self, timeout: float = math.inf) -> None:
        """Sleep until this point is reached. It polls, since CUDA's own wait cannot time out."""
        start = monotonic()
        while not self.reached():
            if (waited := monotonic() - start) > timeout:
                raise TimeoutError(f"waited longer than runtime.timeout ({timeout:g} s) for {self._device}")
            # Late by a tenth of the wait at most, without waking so often as to crowd the GIL.
            sleep(min(max(waited / 10, _SHORTEST_NAP), _LONGEST_NAP))
        if self._event is not None:
            self._event.synchronize()  # Returns at once, and tells torch's stream sanitizer of the wait.

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000


class Exchange:
    """Copies between devices that run beside each other, and beside the work on the current streams.

    Send inside a ``with`` block. What was queued before the block is done before anything is overwritten, and
    what is queued after it finds every copy done. Until then, write to nothing that was sent, and neither
    touch nor free what receives it. On a CPU, whatever is queued has been done.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = list(devices)
        # A copy between GPUs holds up the current stream of both, so each link has its own at both ends. Each
        # priority has its own pool of streams, and no worker or recording takes from this one.
        self._links = {
            link: {end: torch.cuda.Stream(end, priority=-2) for end in link if end.type == "cuda"}
            for link in permutations(devices, 2)
        }
        self._streams = [stream for ends in self._links.values() for stream in ends.values()]

    def __enter__(self) -> None:
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))

    def __exit__(self, *exception: object) -> None:
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def others(self, source: torch.device) -> list[torch.device]:
        """Where `source` can send, in an order that keeps two sources from starting on one destination."""
        place = self._devices.index(source)
        return self._devices[place + 1 :] + self._devices[:place]

    def send(
        self,
        source: torch.device,
        destination: torch.device,
        pairs: Iterable[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        """Copy each pair's first tensor to its second, once the work queued on `source` so far is done."""
        ends = self._links[source, destination]
        if source in ends:
            ends[source].wait_stream(torch.cuda.current_stream(source))
        with ExitStack() as streams:
            for stream in ends.values():
                streams.enter_context(torch.cuda.stream(stream))
            for pair in pairs:
                transfer(*pair)


def own_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Give the calling thread a stream of its own on `device`, for the length of the block."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()
