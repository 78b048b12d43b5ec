"""Decoding with caches of a fixed size, and telling near-ties from faults."""

import pytest
import torch

from dflash_train.config import ShapeConfig, TargetConfig
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter, initial_weights
from dflash_train.errors import UserError
from dflash_train.evaluate.evaluation import evaluate
from dflash_train.evaluate.sessions import DrafterSession
from dflash_train.evaluate.speculative import decode_plainly, decode_speculatively
from dflash_train.evaluate.static import StaticDrafterSession, StaticSessions, StaticTargetSession
from dflash_train.inference.differences import first_difference
from dflash_train.target.loading import load_target
from tests.trainer.chat_models import VOCAB_SIZE, greedy, make_target

PROMPT = [5, 80, 33, 7, 120, 9]
BLOCK, LENGTH = 4, 26
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Learned positions, and none to spare after the answer's last token.
GPT2 = {"model_type": "gpt2", "vocab_size": VOCAB_SIZE, "n_embd": 64, "n_layer": 4, "n_head": 4}
GPT2 |= {"n_positions": len(PROMPT) + LENGTH, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}


def models(family, device="cpu"):
    target = load_target(TargetConfig(random=GPT2)) if family == "gpt2" else make_target(family)
    layers = ("sliding_attention", "full_attention")
    shape = ShapeConfig(
        layers=2, block_size=BLOCK, layer_types=layers, sliding_window=5, target_layer_ids=(0, 2)
    )
    config = DrafterConfig.for_target(shape, target.config, None)
    # Large enough that what is drafted depends on the context.
    weights = {name: weight * 8 for name, weight in initial_weights(config, seed=0).items()}
    expected = greedy(target, PROMPT, LENGTH)
    return target.to(device), Drafter(config, weights).to(device), expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3-sliding", "gpt2"])
def test_static_sessions_draft_and_decode_as_growing_ones_do(family, device, monkeypatch):
    target, drafter, expected = models(family, device)
    static, drafts = StaticSessions(target, drafter, len(PROMPT) + LENGTH), []
    decode_speculatively(target, drafter, list(range(20)), 12, (), static)  # It must leave no trace.

    script = [1, 4, 2, 3, 1, 4, 2, 3, 1, 4]
    for kind in (DrafterSession, StaticDrafterSession):
        drafts.append([])

        def scripted(
            self,
            anchor,
            propose=kind.propose,
        ):
            """Notes the real draft, and gives one that is right as far as the script says."""
            done, count = sum(script[: len(drafts[-1])]), script[len(drafts[-1])]
            drafts[-1].append(propose(self, anchor))
            right = [*expected, 0, 0, 0][done + 1 : done + BLOCK]
            return [(token + (slot == count - 1)) % VOCAB_SIZE for slot, token in enumerate(right)]

        monkeypatch.setattr(kind, "propose", scripted)
        sessions = static if kind is StaticDrafterSession else None
        result = decode_speculatively(target, drafter, PROMPT, LENGTH, (), sessions)
        assert (result.tokens, result.rounds) == (expected, script)
    assert drafts[0] == drafts[1]
    assert len({tuple(draft) for draft in drafts[0]}) > 5
    assert decode_plainly(target, PROMPT, LENGTH, (), static).tokens == expected


@pytest.mark.parametrize("device", DEVICES)
def test_a_static_cache_serves_prompts_of_any_length(device):
    target, drafter, _ = models("llama", device)
    result = evaluate(target, drafter, [([5], 9), (list(range(40)), 30), (PROMPT, 2)], (), cache="static")
    assert (result.matches_greedy, result.cache, result.cuda_graphs) == (True, "static", device == "cuda")


def test_a_target_that_cannot_have_a_static_cache_is_refused_one():
    target, drafter, _ = models("qwen3.5")
    with pytest.raises(UserError, match="needs --cache growing: some of its layers keep another state"):
        evaluate(target, drafter, [(PROMPT, 8)], (), cache="static")


def test_a_static_cache_that_misleads_both_ways_of_decoding_is_refused(monkeypatch):
    target, drafter, _ = models("llama")
    feed = StaticTargetSession.feed
    monkeypatch.setattr(StaticTargetSession, "feed", lambda self, *a, **k: feed(self.restart(), *a, **k))
    with pytest.raises(UserError, match="other tokens with a static cache than with none"):
        evaluate(target, drafter, [(PROMPT, 8)], (), cache="static")


@pytest.mark.gpu
def test_a_target_that_cannot_be_recorded_is_decoded_without_graphs_and_the_user_is_told():
    target, drafter, _ = models("llama", "cuda")
    seen, told = [], []
    target.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output.sum().item()))
    result = evaluate(target, drafter, [(PROMPT, 8)], (), tell=told.append)
    assert (result.matches_greedy, result.cuda_graphs) == (True, False)
    assert "cannot be recorded as a CUDA graph" in told[0]


@pytest.mark.parametrize("device", DEVICES)
def test_attention_is_never_cudnns(device):
    target, drafter, _ = models("llama", device)
    allowed = set()
    target.register_forward_hook(lambda *_: allowed.add(torch.backends.cuda.cudnn_sdp_enabled()))
    evaluate(target, drafter, [(PROMPT, 4)], ())
    assert allowed == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_broken_rollback_is_a_fault_in_any_precision(dtype, monkeypatch):
    target, drafter, _ = models("llama")
    keep = StaticTargetSession.keep
    monkeypatch.setattr(StaticTargetSession, "keep", lambda self, count: keep(self, count - 1))
    result = evaluate(target.to(dtype), drafter.to(dtype), [(PROMPT, 2), (PROMPT, 12)], (), cache="static")
    (found,) = result.differences
    assert (result.faults, found.prompt, found.near_tie) == (1, 1, False)
    assert found.logit_gap > found.tolerance


@pytest.mark.parametrize(("dtype", "near_tie"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_gap_that_only_bfloat16_could_round_away_is_a_near_tie_there(dtype, near_tie):
    target, _, expected = models("llama")
    rival = (expected[0] + 1) % VOCAB_SIZE
    target.lm_head.weight[rival] = 0.995 * target.lm_head.weight[expected[0]]
    best = float(target(torch.tensor([PROMPT])).logits[0, -1].max())
    found = first_difference(target.to(dtype), 0, PROMPT[:-1], [PROMPT[-1], expected[0]], [PROMPT[-1], rival])
    assert (found.position, found.near_tie) == (1, near_tie)
    assert found.logit_gap == pytest.approx(0.005 * best, abs=best * 2 * torch.finfo(dtype).eps)


def test_two_level_tokens_that_are_both_wrong_are_a_fault():
    target, _, expected = models("llama")
    first, second = ((expected[0] + offset) % VOCAB_SIZE for offset in (1, 2))
    target.lm_head.weight[[first, second]] = 0
    found = first_difference(target, 0, PROMPT, [first], [second])
    assert (found.logit_gap, found.near_tie) == (0, False)
