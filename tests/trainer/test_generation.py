"""The engines behind `regenerate`, against decoding with no cache at all."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dflash_train.data.chat.templating import ChatFormat
from dflash_train.errors import UserError
from dflash_train.inference import pages, pool
from dflash_train.inference.batches import BatchEngine
from dflash_train.inference.continuous import ContinuousEngine
from dflash_train.inference.line import Request
from dflash_train.inference.pool import Pool
from dflash_train.inference.sampling import sample
from dflash_train.regenerate.answers import Prompter
from dflash_train.regenerate.local import local_engine
from tests.trainer.chat_models import VOCAB_SIZE, greedy, make_target, make_tokenizer
from tests.trainer.runs import finished

STOPS = frozenset(range(0, VOCAB_SIZE, 16))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def requests(temperature=0.0):
    """Prompts from one token to more than the largest pass, some ending just before a page does."""
    draw = random.Random(0)
    return [
        Request(draw.choices(range(VOCAB_SIZE), k=length), draw.randint(1, 14), STOPS, temperature, length)
        for length in (1, 60, 5, 200, 63, 64, 17, 125, 3, 30, 9, 140)
    ]


def ask(request):
    return (yield request)


def complete(engines, asked):
    return [tokens for batch in Pool(engines).run(map(ask, asked)) for tokens in batch]


def expected(model, request):
    tokens = greedy(model, request.prompt, request.limit)
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in STOPS), None)]


def engine_for(model):
    told = []
    return local_engine(model, Prompter(ChatFormat(make_tokenizer()), 256, 16), 4, told.append), told


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3-sliding"])
def test_continuous_batching_gives_the_greedy_tokens(family, device):
    engine, told = engine_for(make_target(family).to(device))
    assert (type(engine), told) == (ContinuousEngine, [])
    assert complete([engine], requests()) == [expected(make_target(family), r) for r in requests()]


def test_a_sequence_that_ends_is_replaced_while_the_others_go_on(monkeypatch):
    engine, passes, launch = ContinuousEngine(make_target("llama"), 2, 256, 512), [], ContinuousEngine._launch
    monkeypatch.setattr(ContinuousEngine, "_launch", lambda self: passes.append(1) or launch(self))
    complete([engine], [Request([5], limit, ()) for limit in (40, 10, 10, 10)])
    assert len(passes) == 40  # Two plain batches take 50.


def test_requests_wait_for_pages_and_one_that_can_never_fit_is_refused():
    model = make_target("llama")
    assert complete([ContinuousEngine(model, 3, 256, 64)], requests()) == [
        expected(model, r) for r in requests()
    ]
    with pytest.raises(torch.OutOfMemoryError, match="one sequence of 201 tokens"):
        complete([ContinuousEngine(model, 1, 256, 64)], [Request([1] * 200, 1, ())])


def test_what_is_sampled_depends_on_neither_the_engine_nor_the_company():
    alone = complete([BatchEngine(make_target("llama"), 1)], requests(1.0))
    engines = [ContinuousEngine(make_target("llama"), 3, 256, 1024), BatchEngine(make_target("llama"), 2)]
    assert complete(engines, requests(1.0)) == alone != complete(engines, requests())


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    logits, draws = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(300, 4), (torch.arange(300) + 0.5) / 300
    assert sample(logits, torch.ones(300), draws, [0.7] * 300).bincount().tolist() == [0, 200, 0, 100]


def test_tokens_are_sampled_as_often_as_their_probability_says():
    logits, draws = torch.tensor([1.0, -torch.inf, 3.0, 0.0]), torch.arange(1000) / 1000
    counts = sample(logits.expand(1000, 4), torch.full([1000], 2.0), draws).bincount()
    assert counts.tolist() == pytest.approx((1000 * (logits / 2).softmax(0)).tolist(), abs=1)


def gemma2():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma2", vocab_size=VOCAB_SIZE, **sizes)
    ).eval()


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda: make_target("qwen3.5"), "cannot use a paged cache"), (gemma2, "softcap")]
)
def test_a_target_that_cannot_be_paged_gets_plain_batches_and_a_word(make, cause):
    model = make()
    engine, (told,) = engine_for(model)
    assert cause in told
    model.generation_config.eos_token_id = None
    assert complete([engine], requests()[:3]) == [expected(model, request) for request in requests()[:3]]


def test_an_attention_that_is_wrong_is_caught_before_any_answer(monkeypatch):
    attend = pages.attend
    monkeypatch.setattr(pages, "attend", lambda *arguments: attend(*arguments[:-1], pages.PAGE // 2))
    engine, (told,) = engine_for(make_target("llama"))
    assert type(engine) is BatchEngine
    assert "other tokens with a paged cache" in told


def test_an_engine_that_falls_silent_ends_the_job(monkeypatch):
    class Hung:
        capacity = 1

        def serve(self, line):
            line.closed.wait(60)

    monkeypatch.setattr(pool, "_SILENCE_SECONDS", 0)
    with pytest.raises(UserError, match="no token came"):
        complete([Hung()], requests())


def assert_kernel_matches_plain(device, dtype):
    from dflash_train.inference import attention_kernel

    generator = torch.Generator().manual_seed(0)
    table = torch.tensor([[0, 0, 0], [4, 2, 5], [1, 3, 0]], device=device)
    slots, positions = torch.tensor([[1, 1, 2, 2, 0], [149, 150, 63, 64, 0]], device=device).unbind()
    for heads, dim, window in ((6, 64, 1 << 30), (2, 24, 70)):
        queries, keys, values = (
            torch.randn(shape, generator=generator).to(device, dtype)
            for shape in ((5, heads, dim), *[(6, pages.PAGE, 2, dim)] * 2)
        )
        keys[5, 23:] = values[5, 23:] = torch.nan  # What has not been written may hold anything.
        arguments = queries, keys, values, table, slots, positions, 0.2, window
        tolerance = 1e-5 if dtype == torch.float32 else 2e-2
        torch.testing.assert_close(
            attention_kernel.attend(*arguments), pages.attend(*arguments), atol=tolerance, rtol=0
        )


def test_the_kernel_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    status, output = finished(
        "-c", f"from {__name__} import *; assert_kernel_matches_plain('cpu', torch.float32)"
    )
    assert status == 0, output


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_on_a_gpu(dtype):
    assert_kernel_matches_plain("cuda", dtype)
