"""`replica` and `Replicas`."""

import asyncio
import collections
import dataclasses
import functools
import logging
import os
import queue
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.jit._script import script  # torch 2.16 has no public name for it

from torch_threadsafe import Replicas, compile_in_background, replica, wait_for_compiles
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend

from .support import isolated, together

X = torch.ones(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("scratch", torch.zeros(4), persistent=False)
        self.offset, self.grids = torch.zeros(4), [torch.zeros(1)]
        self.eval()

    def forward(self, x):
        return self.last(self.norm(self.first(x))) + self.offset


def pointers(model):
    return [tensor.data_ptr() for tensor in model.state_dict().values()]


@isolated()
def test_a_replica_shares_the_storage_of_the_state_dict_and_nothing_else():
    model = Net()
    model.transposed = model.first.weight.detach().T
    with torch.inference_mode():
        new = replica(model)
    assert pointers(new) == pointers(model) and new.transposed.data_ptr() == model.first.weight.data_ptr()
    assert new.last.weight is new.first.weight is not model.first.weight
    for own in (new.scratch, new.offset, new.grids[0]):
        own += 1
    new.register_forward_hook(lambda *_: None)
    new(X).sum().backward()
    new.train().requires_grad_(False).double()
    assert not (model.scratch.any() or model.offset.any() or model.grids[0].any() or model._forward_hooks)
    weight = model.first.weight
    assert (weight.grad, weight.requires_grad, weight.dtype, model.training) == (None, True, X.dtype, False)


@isolated()
def test_what_holds_a_model_is_copied_and_what_cannot_be_is_shared():
    @dataclasses.dataclass(slots=True, frozen=True)
    class Slotted:
        items: list

    class Client:
        def __deepcopy__(self, memo):
            return self

    class Service:
        def __init__(self):
            self.mean = (model := Net()).norm.running_mean  # met before its module
            self.models, self.me, self.slotted = collections.defaultdict(list, a=[model]), self, Slotted([])
            self.pair = collections.namedtuple("Pair", "model names")(model, {model: "net"})
            self.recent, self.generator = collections.deque([1], 3), torch.Generator()
            self.chain = functools.reduce(lambda inner, _: [inner], range(5000), [])
            self.shared = [threading.Lock(), threading.Event(), queue.Queue(), logging.getLogger(), sys.stdin]
            self.shared += [ThreadPoolExecutor(), (x for x in ()), Client(), index]

    index = {"large": torch.ones(3)}
    new = replica(old := Service(), share=[index])
    (model,) = new.models["a"]
    assert new.me is new and model is new.pair.model is not old.pair.model and new.pair.names[model] == "net"
    assert new.mean is model.norm.running_mean and new.mean.data_ptr() == old.mean.data_ptr()
    assert new.models["b"] == [] == new.slotted.items is not old.slotted.items and new.recent.maxlen == 3
    assert new.generator is not old.generator and new.chain is not old.chain
    assert all(ours is theirs for ours, theirs in zip(new.shared, old.shared, strict=True))
    with pytest.raises(TypeError, match="replica of a function"):
        replica(lambda: None)
    with pytest.raises(ValueError, match="lazy module"):
        replica(nn.LazyLinear(2))


@isolated()
def test_hooks_follow_the_copy_and_what_only_their_closures_hold_stays_shared():
    def keep(layer, inputs, output, default=None):
        nonlocal calls
        calls += 1
        seen.append((layer, model, names[layer], default, weak()))
        model.features = output

    model, seen, calls = Net(), [], 0
    names, weak, keep.__defaults__ = {model.first: "first"}, weakref.ref(model), (model.norm,)
    model.first.register_forward_hook(keep)
    model.ask, model.cached = functools.partial(Net.forward, model), functools.lru_cache(model.forward)
    model.last.bias.register_hook(lambda gradient: gradient * 0)
    new = replica(model)
    for call in (new, new.ask, new.cached):
        call(X).sum().backward()
    assert seen == [(new.first, new, "first", new.norm, new)] * 3 and calls == 3
    assert not hasattr(model, "features") and not new.last.bias.grad.any()


@isolated()
def test_compiled_forwards_follow_the_copy_and_are_not_compiled_again():
    def in_place(model):
        model.compile(backend=backend)
        return model

    def forward(model):
        model.forward = torch.compile(model.forward, backend=backend)
        return model

    def wrapped(model):
        return torch.compile(model, backend=backend)

    def in_the_background(model):
        (compiled := compile_in_background(model, backend=backend))(X)
        assert wait_for_compiles(TIMEOUT)
        return compiled

    for prepare in (in_the_background, in_place, forward, wrapped):
        torch.compiler.reset()
        backend = Backend()
        before = (model := prepare(Net()))(X)
        (new := replica(model)).offset += 1
        torch.testing.assert_close((new(X), model(X)), (before + 1, before))
        assert (backend.compiles, backend.runs) == (1, 3), prepare
    model = torch.compile(nn.Linear(4, 4), backend=(backend := Backend()))  # Dynamo wraps torch's own layers.
    before, new = model(X), replica(model)
    new.bias = nn.Parameter(new.bias + 1)
    torch.testing.assert_close(new(X), before + 1)
    assert backend.compiles == 1


@isolated()
def test_a_sentinel_is_still_itself():
    (model := Net()).mode = missing = object()
    assert replica(model).mode is missing


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x @ self.weight * self.calls


@isolated()
def test_weights_of_other_kinds():
    class Quantised(nn.Parameter):
        pass

    warnings.simplefilter("ignore")
    odd = nn.Linear(4, 4)
    odd.weight = Quantised(odd.weight.detach())
    odd.weight.scales = torch.ones(4)
    assert type(weight := replica(odd).weight) is Quantised and weight.scales is odd.weight.scales
    models = [nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.utils.weight_norm(nn.Linear(4, 4))]
    models += [odd, nn.LSTM(4, 4), torch.fx.symbolic_trace(Net()), script(Counter())]
    for model in models:
        new = replica(model)
        assert pointers(new) == pointers(model), model
        torch.testing.assert_close(new(X), model(X))
    packed = torch.ao.nn.quantized.dynamic.Linear(4, 4)
    assert replica(packed)._packed_params._packed_params is packed._packed_params._packed_params


def queued(pool, count):
    deadline = time.monotonic() + TIMEOUT
    while len(pool._queue) != count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def borrowing(pool, function=lambda model: model, **options):
    with pool.borrow(**options) as model:
        return function(model)


@isolated()
def test_borrowers_get_replicas_of_their_own_and_a_failed_one_is_dropped():
    pool, gate = Replicas(original := Net(), size=2), Gate()
    first, second = race(lambda: borrowing(pool, lambda m: gate() or m), gate, lambda: borrowing(pool))
    assert len({first, second, original}) == 3 and borrowing(pool) is first
    with pytest.raises(ZeroDivisionError):
        borrowing(pool, lambda _: 1 / 0)
    with pool.borrow() as one, pool.borrow() as other:
        assert one is second and other not in (first, second, original)
        with pytest.raises(TimeoutError, match="not free"):
            Worker(lambda: borrowing(pool, timeout=0.01)).result()
        for block in (pool.borrow, pool.exclusive):
            with pytest.raises(RuntimeError, match="for ever"), block():
                pass
    assert not pool._queue
    for size in (0, 1.5, True):
        with pytest.raises(ValueError, match="positive integer"):
            Replicas(original, size)


@isolated()
def test_exclusive_waits_for_borrowers_and_later_ones_wait_for_it_and_see_its_change():
    def reload():
        with pool.exclusive() as model:
            model.version = 2

    def request(model):
        gate()
        return model.version, Worker(lambda: borrowing(pool).version).result()  # It must not queue.

    (original := Net()).version = 1
    pool, gate = Replicas(original), Gate()
    early, reloader = gate.hold(lambda: borrowing(pool, request)), Worker(reload)
    queued(pool, 2)
    late = Worker(lambda: borrowing(pool).version)
    queued(pool, 3)
    gate.open()
    assert (early.result(), reloader.result(), late.result(), original.version) == ((1, 1), None, 2, 2)


@isolated()
def test_no_borrower_sees_half_a_reload():
    def work(index):
        for version in range(100):
            with pool.borrow() if index else pool.exclusive() as model:
                if not index:
                    model.load_state_dict(
                        {k: torch.full_like(v, version) for k, v in model.state_dict().items()}
                    )
                assert model.weight[0, 0] == model.bias[0] and lent.setdefault(model, index) == index
                del lent[model]
                assert len(lent) < 3

    model, lent = nn.Linear(1, 1), {}
    model.bias.data.copy_(model.weight[0])
    pool = Replicas(model, size=3)
    sys.setswitchinterval(1e-5)
    together(work, 5)


@isolated()
def test_a_loan_can_end_on_another_thread_or_be_dropped_and_does_not_survive_a_fork():
    def stream():
        with pool.borrow() as model:
            yield model

    async def serve():
        await asyncio.to_thread(next, response := stream())
        with pytest.raises(TimeoutError):  # and no RuntimeError, though it is the same thread
            await asyncio.to_thread(borrowing, pool, timeout=0.01)
        Worker(response.close).result()

    pool, gate = Replicas(Net(), size=1), Gate()
    asyncio.run(serve())
    pool.borrow().__enter__()  # as when an interrupt skips `__exit__`
    holder = gate.hold(lambda: borrowing(pool, lambda _: gate(), timeout=TIMEOUT))
    if not (child := os.fork()):
        try:
            os._exit(borrowing(pool, lambda _: 0, timeout=1))
        finally:
            os._exit(1)
    gate.open()
    assert (holder.result(), os.waitpid(child, 0)[1]) == (None, 0)
