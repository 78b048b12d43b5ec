"""Continuous batching: a sequence that ends is replaced in the very next pass.

Passes have a few fixed sizes, so on a GPU each is the replay of one CUDA graph. The host's share of a pass is
array operations over all sequences at once. A request is admitted only with pages for its prompt and its
whole limit, so none ever has to be evicted.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_train.drafter.rows import Ints
from dflash_train.errors import UserError
from dflash_train.inference.differences import is_greedy
from dflash_train.inference.line import Line, Request
from dflash_train.inference.pages import PAGE, PagedCache, paged_attention
from dflash_train.inference.replay import NotStatic, Replayed
from dflash_train.inference.sampling import NOT_FINITE, sample

_SMALLEST_PASS, _LEAST_LARGEST_PASS = 8, 128
_SHARE_OF_FREE_MEMORY = 0.7  # The rest is for activations and logits.
_TRIAL_TOKENS = 6
_NO_TOKEN = -1  # What a row gets whose logits are not finite.


class ContinuousEngine:
    """Up to `capacity` sequences of at most `longest` tokens, in a cache of `tokens` if memory allows.

    Raises:
        NotStatic: If the target does not allow it.
    """

    def __init__(self, model: Any, capacity: int, longest: int, tokens: int) -> None:
        self.capacity = capacity
        self._model = model
        with torch.no_grad(), self._on_device(), paged_attention(model):
            count = 1 + min(_pages_for(tokens) + capacity, self._pages_that_fit())
            self._cache = PagedCache(model, count, capacity + 1, min(count, _pages_for(longest)))
            sizes = [max(2 * capacity, _LEAST_LARGEST_PASS)]
            while sizes[-1] > _SMALLEST_PASS:
                sizes.append(-(-sizes[-1] // 2))
            self._passes = {size: Replayed(self._forward, 3 * size, model.device) for size in sizes}
        self._largest = sizes[0]
        self._table = np.zeros(self._cache.table.shape, dtype=np.int64)
        # Laid out as the cache is: each token, and the random number from which it is sampled.
        self._ids, self._draws = np.zeros((count, PAGE), np.int64), np.zeros((count, PAGE), np.float32)
        # By slot: tokens known, tokens in the cache, the length at which it is cut, and its temperature.
        self._known, self._fed, self._end = np.zeros((3, capacity + 1), dtype=np.int64)
        self._temperatures = np.zeros(capacity + 1, dtype=np.float32)
        self._stops: set[int] = set()  # Of any request.
        self._clear()

    def check(self, prompt: list[int]) -> None:
        """Raise NotStatic unless two sequences, decoded together, are what the target gives with no cache."""
        requests = [Request(ids, _TRIAL_TOKENS, ()) for ids in (prompt, prompt[: len(prompt) // 2])]
        line, finished = Line(), list[tuple[Request, list[int]]]()
        line.ask((), requests)
        with torch.no_grad(), self._on_device(), paged_attention(self._model):
            while len(finished) < len(requests):
                self._admit(line)
                finished += self._finish(*self._launch())
        if not all(is_greedy(self._model, request.prompt, tokens) for request, tokens in finished):
            raise NotStatic("it gives other tokens with a paged cache than with none")

    def serve(self, line: Line) -> None:
        self._clear()
        finished: list[tuple[Request, list[int]]] = []
        with torch.no_grad(), self._on_device(), paged_attention(self._model):
            while not line.closed.is_set():
                self._admit(line)
                if self._requests:
                    slots, chosen = self._launch()
                    # Only now, so that the thread which takes them up runs while the device does.
                    line.report(len(slots), finished)
                    finished = self._finish(slots, chosen)
                if finished and not self._requests:
                    line.report(0, finished)
                    finished = []

    def _on_device(self) -> Any:
        return torch.cuda.device_of(next(self._model.parameters()))

    def _pages_that_fit(self) -> int:
        device = self._model.device
        if device.type != "cuda":
            return 1 << 30  # The host's memory is only taken as pages are written.
        probe = PagedCache(self._model, 1, 1, 1)
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        probe.logits(zero, zero, zero)
        return int(_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0] / probe.bytes_per_page)

    def _forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        ids, slots, positions = (column.contiguous() for column in rows.view(-1, 3).unbind(1))
        logits = self._cache.logits(ids, slots, positions)
        largest, likeliest = logits.max(-1)
        return logits, likeliest.masked_fill(~largest.isfinite(), _NO_TOKEN)

    def _clear(self) -> None:
        self._requests: dict[int, Request] = {}
        self._next: list[Request] = []  # Taken from the line, and waiting for pages.
        self._free_slots = list(range(self.capacity, 0, -1))
        self._free_pages = list(range(len(self._ids) - 1, 0, -1))
        self._known[:] = self._fed[:] = 0

    def _admit(self, line: Line) -> None:
        """Takes no more than the next pass can begin, which leaves the rest to other engines."""
        admitted, backlog = [], int((self._known - self._fed).sum())
        while self._free_slots and backlog < self._largest:
            self._next = self._next or line.take(1, wait=not self._requests)
            if not self._next:
                break
            request = self._next[0]
            start, end = len(request.prompt), len(request.prompt) + request.limit
            if (count := _pages_for(end)) > len(self._free_pages):
                if not self._requests:
                    raise torch.OutOfMemoryError(f"the cache has no room for one sequence of {end} tokens")
                break
            slot, pages = self._free_slots.pop(), [self._free_pages.pop() for _ in range(count)]
            self._requests[slot], self._table[slot, :count] = self._next.pop(), pages
            self._known[slot], self._end[slot], self._temperatures[slot] = start, end, request.temperature
            self._ids[self._places(slot, np.arange(start))] = request.prompt
            if request.temperature:
                self._draws[self._places(slot, np.arange(start, end))] = request.draws()
            self._stops.update(request.stops)
            admitted.append(slot)
            backlog += start
        if admitted:
            self._cache.table[admitted] = torch.from_numpy(self._table[admitted]).to(self._model.device)

    def _launch(self) -> tuple[Ints, Tensor]:
        """Queues a pass. Returns the slots that get a new token from it, and those tokens."""
        waiting = self._known - self._fed
        slots = np.flatnonzero(waiting)
        slots = slots[np.argsort(waiting[slots], kind="stable")]  # Prompts get the room that is left.
        before = np.cumsum(waiting[slots]) - waiting[slots]
        counts = np.clip(self._largest - before, 0, waiting[slots])
        owners = np.repeat(slots, counts)
        positions = np.arange(len(owners)) + np.repeat(self._fed[slots] - before, counts)
        self._fed[slots] += counts
        caught_up = counts == waiting[slots]
        slots, rows = slots[caught_up], (before + counts - 1)[caught_up]
        sampled = np.flatnonzero(self._temperatures[slots])
        # Uploaded before the pass is queued, since a copy from the host would wait for it.
        last, some, temperatures, draws = (
            torch.from_numpy(array).to(self._model.device)
            for array in (
                rows,
                sampled,
                self._temperatures[slots[sampled]],
                self._draws[self._places(slots[sampled], self._known[slots[sampled]])],
            )
        )
        size = min(size for size in self._passes if size >= len(owners))
        inputs = np.stack([self._ids[self._places(owners, positions)], owners, positions], axis=1)
        logits, likeliest = self._passes[size](inputs.ravel())
        chosen = likeliest[last]
        if len(sampled):
            top_ps = [self._requests[slot].top_p for slot in slots[sampled].tolist()]
            drawn = sample(logits[last[some]], temperatures, draws, top_ps)
            chosen[some] = drawn.masked_fill(chosen[some] == _NO_TOKEN, _NO_TOKEN)
        return slots, chosen

    def _finish(self, slots: Ints, chosen: Tensor) -> list[tuple[Request, list[int]]]:
        """Waits for a pass, and frees the sequences that it ends."""
        if _NO_TOKEN in (tokens := chosen.cpu().numpy()):
            raise UserError(NOT_FINITE)
        self._ids[self._places(slots, self._known[slots])] = tokens
        self._known[slots] += 1
        finished = []
        may_end = np.isin(tokens, list(self._stops)) | (self._known[slots] == self._end[slots])
        for slot, token in zip(slots[may_end].tolist(), tokens[may_end].tolist(), strict=True):
            request = self._requests[slot]
            if token in request.stops or self._known[slot] == self._end[slot]:
                new = self._ids[self._places(slot, np.arange(len(request.prompt), self._known[slot]))]
                finished.append((self._requests.pop(slot), new.tolist()))
                self._free_pages += self._table[slot, : _pages_for(self._end[slot])][::-1].tolist()
                self._free_slots.append(slot)
                self._known[slot] = self._fed[slot] = 0
        return finished

    def _places(self, slots: int | Ints, positions: Ints) -> tuple[Ints, Ints]:
        return self._table[slots, positions // PAGE], positions % PAGE


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
