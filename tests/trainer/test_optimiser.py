from collections import Counter
from itertools import permutations

import pytest
import torch

from dflash_train.devices import streams
from dflash_train.devices.processes import World
from dflash_train.devices.streams import Exchange
from dflash_train.drafter.model import to_published
from dflash_train.optimiser import STATE_KINDS, ShardedAdamW, learning_rate
from dflash_train.plan.costs import shared_update_seconds
from tests.trainer.runs import on_call, tiny_config

SHAPES = {"a": (8, 6), "b": (32,), "c": (3, 5), "d": (16, 4)}
# torch tells cpu:0 from cpu:1, which is enough to split the state.
LAYOUTS = [["cpu"], ["cpu"] * 3, ["cpu:0", "cpu:1", "cpu:0"], ["cpu:0", "cpu:1", "cpu:2"]]
LAYOUTS += [pytest.param(names, marks=pytest.mark.gpu) for names in (["cuda:0"] * 3, ["cuda:0", "cpu"])]


def random_tensors(generator, scale=1.0):
    return {name: scale * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def update(optimiser, devices, parts, loss=1.0):
    on_device = [
        {name: g.to(d, copy=True) for name, g in part.items()} for part, d in zip(parts, devices, strict=True)
    ]
    return optimiser.step(on_device, *torch.tensor([loss, 4.0], device=devices[0]), 0.01)


@pytest.mark.parametrize("names", LAYOUTS)
def test_equals_clipping_and_torchs_adamw(names):
    generator, devices = torch.Generator().manual_seed(0), [torch.device(name) for name in names]
    weights = random_tensors(generator)
    optimiser = ShardedAdamW(tiny_config("train.weight_decay=0.1"), weights, devices, torch.float32, World())
    theirs = torch.optim.AdamW(weights.values(), lr=0.01, weight_decay=0.1)
    for scale in (10.0, 0.01, 1.0):  # Some are clipped and some not.
        parts = [random_tensors(generator, scale) for _ in devices]
        norm = update(optimiser, devices, parts)
        for name, weight in weights.items():
            weight.grad = sum(part[name] for part in parts) / 4
        torch.testing.assert_close(norm.cpu(), torch.nn.utils.clip_grad_norm_(weights.values(), 1.0))
        theirs.step()
    for copy in optimiser.weights.values():
        torch.testing.assert_close(copy, weights, check_device=False)


@pytest.mark.parametrize("names", LAYOUTS)
def test_muon_equals_torchs_on_each_published_matrix_and_leaves_the_rest_to_adamw(names):
    generator, devices = torch.Generator().manual_seed(0), [torch.device(name) for name in names]
    shapes = {"0.kv_proj": (16, 24), "1.kv_proj": (16, 24), "0.q_proj": (16, 24), "0.o_proj": (24, 16)}
    shapes |= {"norm": (24,), "0.base_kernel": (2, 2, 8), "successor_codebook": (40, 8)}
    start = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    run = tiny_config("train.optimiser=muon", "train.weight_decay=0.1", "train.clip_norm=1e9")
    optimiser = ShardedAdamW(run, start, devices, torch.float32, World())
    weights = {name: weight.clone() for name, weight in to_published(start).items()}
    matrices, rest = (
        [w for name, w in weights.items() if ("proj" in name) == side] for side in (True, False)
    )
    theirs = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, weight_decay=0.1),
    ]
    for _ in range(3):
        parts = [{n: torch.randn(shape, generator=generator) for n, shape in shapes.items()} for _ in devices]
        update(optimiser, devices, parts)
        for name, gradient in to_published({n: sum(part[n] for part in parts) / 4 for n in shapes}).items():
            weights[name].grad = gradient
        for each in theirs:
            each.step()
    for copy in optimiser.weights.values():
        for name, ours in to_published(copy).items():
            change = weights[name] - to_published(start)[name]
            assert (ours.cpu() - weights[name]).norm() < 0.03 * change.norm(), name  # torch's is in bfloat16.


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_the_bfloat16_weights_follow_their_masters(kind):
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    start = random_tensors(generator, 0.01)
    optimiser = ShardedAdamW(tiny_config(f"train.optimiser={kind}"), start, [cpu], torch.bfloat16, World())
    update(optimiser, [cpu], [{name: g.bfloat16() for name, g in random_tensors(generator).items()}])
    for name, master in optimiser.state("weights").items():
        assert torch.equal(optimiser.weights[cpu][name], master.bfloat16())
        assert not torch.equal(master, start[name])


def test_updates_below_bfloat16s_precision_add_up_in_the_master():
    cpu = torch.device("cpu")
    optimiser = ShardedAdamW(tiny_config(), {"w": torch.full((4,), 64.0)}, [cpu], torch.bfloat16, World())
    for _ in range(50):
        update(optimiser, [cpu], [{"w": torch.ones(4, dtype=torch.bfloat16)}])
    assert optimiser.weights[cpu]["w"].tolist() == [63.5] * 4


@pytest.mark.parametrize(("gradient", "loss"), [(torch.nan, 1.0), (torch.inf, 1.0), (1.0, torch.nan)])
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_non_finite_step_changes_nothing(kind, gradient, loss):
    generator, devices = torch.Generator().manual_seed(0), [torch.device("cpu")]
    optimiser = ShardedAdamW(
        tiny_config(f"train.optimiser={kind}"), random_tensors(generator), devices, torch.float32, World()
    )
    update(optimiser, devices, [random_tensors(generator)])
    before = [
        {name: tensor.clone() for name, tensor in optimiser.state(kind).items()} for kind in STATE_KINDS
    ]
    bad = random_tensors(generator)
    bad["c"][0, 0] = gradient
    update(optimiser, devices, [bad], loss)
    torch.testing.assert_close([optimiser.state(kind) for kind in STATE_KINDS], before, atol=0, rtol=0)
    assert optimiser.updates == 1


def cpus(count):
    return [torch.device("cpu", index) for index in range(count)]


def random_gradients(generator, devices):
    return [{name: g.bfloat16() for name, g in random_tensors(generator).items()} for _ in devices]


@pytest.mark.parametrize("count", [2, 3, 6])  # Of six, two own nothing.
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_several_devices_give_exactly_the_weights_of_one(kind, recorded, count):
    generator, run = torch.Generator().manual_seed(0), tiny_config(f"train.optimiser={kind}")
    start, layouts = random_tensors(generator), (cpus(count), cpus(1) * count)
    several, one = (
        ShardedAdamW(run, start, devices, torch.bfloat16, World(), devices if recorded else ())
        for devices in layouts
    )
    gradients = [random_gradients(generator, devices) for devices in layouts]  # A recording's stay in place.
    for _ in range(3):
        # Whole numbers add up alike in any order.
        parts = [
            {n: (4 * g).round() for n, g in part.items()} for part in random_gradients(generator, layouts[0])
        ]
        for optimiser, held in zip((several, one), gradients, strict=True):
            for buffers, part in zip(held, parts, strict=True):
                torch._foreach_copy_(list(buffers.values()), list(part.values()))
            optimiser.step(held, *torch.tensor([1.0, 4.0]), 0.01)
    [expected] = one.weights.values()
    assert not any(torch.equal(expected[name], start[name].bfloat16()) for name in start)
    torch.testing.assert_close(list(several.weights.values()), [expected] * count, atol=0, rtol=0)


def test_the_devices_take_turns_and_each_weight_leaves_before_the_next_is_updated(monkeypatch):
    generator, devices, events = torch.Generator().manual_seed(0), cpus(2), []
    run = tiny_config("train.optimiser=adamw")
    optimiser = ShardedAdamW(run, random_tensors(generator), devices, torch.bfloat16, World())
    on_call(monkeypatch, ShardedAdamW, "_update", None, lambda _, owner, *rest: events.append(owner.index))
    on_call(monkeypatch, Exchange, "send", None, lambda _, a, b, pairs: events.append((a.index, b.index)))
    update(optimiser, devices, random_gradients(generator, devices))
    assert events == [(0, 1), (1, 0), *[0, (0, 1), 1, (1, 0)] * 2]


def test_no_two_devices_start_on_the_same_destination():
    exchange = Exchange(devices := cpus(5))
    rounds = list(zip(*map(exchange.others, devices), strict=True))
    assert all(len(set(destinations)) == 5 for destinations in rounds)
    links = [link for destinations in rounds for link in zip(devices, destinations, strict=True)]
    assert Counter(links) == Counter(permutations(devices, 2))


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_the_plan_counts_the_bytes_that_the_busiest_device_moves(count, monkeypatch):
    generator, devices, phases = torch.Generator().manual_seed(0), cpus(count), []
    start, send = random_tensors(generator), Exchange.send
    optimiser = ShardedAdamW(tiny_config(), start, devices, torch.bfloat16, World())

    def counting(exchange, source, destination, pairs):
        pairs = list(pairs)
        for port in ((source, "out"), (destination, "in")):
            phases[-1][port] += sum(sent.nbytes for sent, _ in pairs)
        send(exchange, source, destination, pairs)

    on_call(monkeypatch, Exchange, "__enter__", None, lambda exchange: phases.append(Counter()))
    monkeypatch.setattr(Exchange, "send", counting)
    update(optimiser, devices, random_gradients(generator, devices))
    sizes = {name: weight.numel() for name, weight in start.items()}
    moved = sum(max(phase.values(), default=0) for phase in phases)
    assert shared_update_seconds(sizes, count, alone=0, link=1) == moved


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("late", ["work", "copies"])
def test_a_gpu_and_a_cpu_exchange_beside_the_current_stream_and_in_order_with_it(late, kind, monkeypatch):
    generator, run = torch.Generator().manual_seed(0), tiny_config(f"train.optimiser={kind}")
    gpu, cpu = devices = [torch.device("cuda:0"), torch.device("cpu")]
    start, copied_on, transfer = random_tensors(generator), set(), streams.transfer
    mixed, plain = (ShardedAdamW(run, start, on, torch.float32, World()) for on in (devices, cpus(2)))
    update_stage, send = mixed._update, mixed._exchange.send

    def delay(what):
        if what == late:
            torch.cuda._sleep(20_000_000)

    def late_transfer(*pair):
        delay("copies")
        copied_on.add(torch.cuda.current_stream(gpu))
        transfer(*pair)

    def late_send(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(streams, "transfer", late_transfer)
            send(*arguments)

    def late_update(*arguments):
        delay("work")
        update_stage(*arguments)

    mixed._update, mixed._exchange.send = late_update, late_send
    for _ in range(2):
        parts = [random_tensors(generator) for _ in devices]
        update(plain, cpus(2), parts)
        halves, scalars = (
            {name: (g / 2).to(gpu) for name, g in parts[0].items()},
            torch.tensor([1.0, 4.0]).to(gpu),
        )
        delay("work")
        mixed.step([{name: half * 2 for name, half in halves.items()}, parts[1]], *scalars, 0.01)
        seen = {name: weight.clone() for name, weight in mixed.weights[gpu].items()}
        torch.testing.assert_close(seen, mixed.weights[cpu], atol=0, rtol=0, check_device=False)
        torch.testing.assert_close(mixed.weights[cpu], plain.weights[cpus(1)[0]], atol=1e-4, rtol=0)
    assert len(copied_on) == 2 and torch.cuda.current_stream(gpu) not in copied_on


def test_the_rate_warms_up_then_follows_a_cosine():
    train = tiny_config("train.learning_rate=1.0").train
    rates = [learning_rate(train, step, 100) for step in range(1, 101)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert rates[52] == pytest.approx(0.5)
    assert 0 < rates[-1] < 1e-3
    assert learning_rate(train, 1, 1) == 1.0
