from functools import cache

import pytest
import torch

from dflash_train.config import ShapeConfig
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter, initial_weights
from dflash_train.evaluate.evaluation import Prompt, evaluate
from dflash_train.evaluate.speculative import (
    DrafterSession,
    TargetSession,
    decode_plainly,
    decode_speculatively,
)
from tests.trainer.chat_models import FAMILIES, VOCAB_SIZE, greedy, make_target

PROMPT = [5, 80, 33, 7, 120, 9]
BLOCK = 4
LENGTH = 32


@cache
def models(family):
    """A target, an untrained drafter for it, and the target's greedy continuation of PROMPT."""
    target = make_target(family)
    shape = ShapeConfig(layers=1, block_size=BLOCK, target_layer_ids=(2, 0))
    config = DrafterConfig.for_target(shape, target.config, None)
    expected = greedy(target, PROMPT, LENGTH + BLOCK)
    assert len(set(expected)) > LENGTH // 2, "a repetitive answer would hide mistakes"
    return target, Drafter(config, initial_weights(config, seed=0)), expected


def script_drafts(monkeypatch, expected, right):
    """Makes the draft for the anchor at new token n wrong in one slot, after `right(n)` correct ones."""
    contexts = []

    def propose(self, anchor):
        contexts.append(self._context)
        done = len(self._context[0][0]) - len(PROMPT)
        assert anchor == expected[done]
        draft = expected[done + 1 : done + BLOCK]
        return [(token + (slot == right(done))) % VOCAB_SIZE for slot, token in enumerate(draft)]

    monkeypatch.setattr(DrafterSession, "propose", propose)
    return contexts


@pytest.mark.parametrize("family", FAMILIES)
def test_output_is_greedy_with_a_useless_drafter(family):
    target, drafter, expected = models(family)
    assert decode_plainly(target, PROMPT, LENGTH, ()).tokens == expected[:LENGTH]
    assert decode_speculatively(target, drafter, PROMPT, LENGTH, ()).tokens == expected[:LENGTH]


@pytest.mark.parametrize("replay", [False, True], ids=["as the cache allows", "by replay"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_tokens_leave_no_trace_in_either_model(monkeypatch, family, replay):
    target, drafter, expected = models(family)
    if replay:
        monkeypatch.setattr(
            TargetSession, "allow_rollback", lambda self, most: setattr(self, "replays", True)
        )
    contexts = script_drafts(monkeypatch, expected, lambda done: {0: 0, 1: 3, 5: 1, 7: 2}[done % 10])
    result = decode_speculatively(target, drafter, PROMPT, LENGTH, ())
    assert result.tokens == expected[:LENGTH]
    assert result.rounds == [1, 4, 2, 3] * 3 + [1]

    states = target(torch.tensor([PROMPT + expected[:30]]), output_hidden_states=True).hidden_states
    whole = drafter.project_context(torch.cat([states[3][0], states[1][0]], dim=-1))
    torch.testing.assert_close(contexts[-1], whole, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_prompt_of_one_token(family):
    target, drafter, _ = models(family)
    assert decode_speculatively(target, drafter, [5], 8, ()).tokens == greedy(target, [5], 8)


@pytest.mark.parametrize("end", range(1, BLOCK + 3))
def test_output_ends_at_a_stop_token_or_the_limit_in_any_slot(monkeypatch, end):
    target, drafter, expected = models("llama")
    script_drafts(monkeypatch, expected, lambda done: BLOCK)
    for limit, stops in ((LENGTH, {expected[end - 1]}), (end, ())):
        result = decode_speculatively(target, drafter, PROMPT, limit, stops)
        assert result.tokens == decode_plainly(target, PROMPT, limit, stops).tokens == expected[:end]
        assert sum(result.rounds) == end - 1


def test_acceptance_length_is_a_mean_of_each_prompts_mean(monkeypatch):
    target, drafter, expected = models("llama")
    script_drafts(monkeypatch, expected, lambda done: 3 if done == 0 else 0)
    result = evaluate(
        target, drafter, [(PROMPT, 5), (PROMPT, 7), (PROMPT, 1)], ()
    )  # Rounds: 4; 4, 1, 1; none.
    assert result.acceptance_length == (4 + 2) / 2
    assert result.acceptance_by_position == [0.5, 0.5, 0.5]
    assert (result.prompts, result.rounds, result.tokens, result.matches_greedy) == (3, 4, 13, True)


def test_a_broken_rollback_is_reported_as_a_mismatch(monkeypatch):
    target, drafter, _ = models("llama")
    monkeypatch.setattr(TargetSession, "keep", lambda self, count: None)
    result = evaluate(target, drafter, [(PROMPT, 12), (PROMPT, 2)], ())
    assert (result.matches_greedy, result.mismatched_prompts) == (False, 1)


def test_a_sample_is_split_at_its_first_answer():
    prompt = Prompt.of_sample([1, 2, 3, 4, 5, 6], [False, False, True, True, False, True])
    assert prompt == Prompt([1, 2], [3, 4])
    assert (prompt.default_limit(64, {4}), prompt.default_limit(64, {9})) == (64, 2)
    assert Prompt.of_sample([1, 2, 3], [True] * 3) == Prompt([1], [2, 3])
    assert Prompt.of_sample([1, 2], [False] * 2).default_limit(64, ()) == 64


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_output_is_greedy_on_a_gpu(family):
    config = models(family)[1].config
    drafter = Drafter(config, initial_weights(config, seed=0)).cuda()
    assert evaluate(make_target(family).cuda(), drafter, [(PROMPT, LENGTH)], ()).matches_greedy
