"""At a temperature, what is decoded with a drafter has the target's own distribution."""

import json

import pytest
import torch

from dflash_train import cli
from dflash_train.evaluate.choosing import Draft, Sampler
from dflash_train.evaluate.speculative import decode_plainly, decode_speculatively
from dflash_train.evaluate.static import StaticSessions
from tests.trainer.runs import train
from tests.trainer.test_dflash2 import PROMPT, small_models

TEMPERATURE, LENGTH, ANSWERS = 1.5, 60, 12
CPU = torch.device("cpu")
# Kolmogorov's statistic exceeds this for one true sample in a thousand.
LEVEL = 1.95


def misfit(chances, tokens):
    """Kolmogorov's statistic for `tokens` [n] as draws from `chances` [n, V].

    A random point within each token's share, with the tokens in order of chance, is then uniform.
    """
    own = chances.gather(1, tokens[:, None])
    within = torch.rand(len(tokens), generator=torch.Generator().manual_seed(99))  # Not the sampler's seed.
    points = ((chances * (chances > own)).sum(1) + within * own[:, 0]).sort().values
    return float((points - torch.linspace(0, 1, len(points))).abs().max()) * len(points) ** 0.5


def decoded_misfit(architecture, cache="growing", device="cpu", rounds=frozenset({1, 4})):
    target, drafter = (model.to(device) for model in small_models(architecture or "dflash"))
    sampler = Sampler(TEMPERATURE, 0, target.device)
    static = StaticSessions(target, drafter, len(PROMPT) + LENGTH, sampler) if cache == "static" else None
    decode, models = (decode_speculatively, [target, drafter]) if architecture else (decode_plainly, [target])
    results = [decode(*models, PROMPT, LENGTH, (), static, sampler) for _ in range(ANSWERS)]
    if architecture:
        assert rounds <= {count for result in results for count in result.rounds}
    ids = torch.tensor([PROMPT + result.tokens for result in results])
    logits = target(ids.to(device)).logits[:, len(PROMPT) - 1 : -1].cpu()
    return misfit((logits / TEMPERATURE).softmax(-1).flatten(0, 1), ids[:, len(PROMPT) :].flatten())


@pytest.mark.parametrize(
    ("cache", "device"),
    [("growing", "cpu"), ("static", "cpu"), pytest.param("static", "cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("architecture", [None, "dflash", "dflash2"])
def test_answers_have_the_targets_distribution(architecture, cache, device):
    assert decoded_misfit(architecture, cache, device) < LEVEL


@pytest.mark.parametrize("architecture", ["dflash", "dflash2"])
def test_without_rejection_they_do_not(architecture, monkeypatch):
    verify = Sampler.verify

    def accept_all(self, logits, draft):
        return torch.cat([draft.tokens[: len(logits) - 1], verify(self, logits, draft)[-1:]])

    monkeypatch.setattr(Sampler, "verify", accept_all)
    assert decoded_misfit(architecture, rounds={4}) > 2 * LEVEL


def test_a_verified_token_has_the_targets_distribution_and_stands_as_often_as_it_can():
    count, sampler = 50_000, Sampler(1.0, 0, CPU)
    p, q = torch.tensor([[0.4, 0.3, 0.2, 0.1, 0.0], [0.1, 0.6, 0.0, 0.2, 0.1]])
    offered = q.log().expand(count, -1)
    draft = Draft(sampler.choose(offered), offered)
    picks = sampler.verify(p.log().expand(count + 1, -1), draft)[:-1]
    assert (picks.bincount(minlength=5) / count).tolist() == pytest.approx(p.tolist(), abs=0.008)
    assert float((picks == draft.tokens).float().mean()) == pytest.approx(
        float(torch.minimum(p, q).sum()), abs=0.008
    )


def test_a_selectors_draft_is_drawn_by_the_scores_that_it_reports():
    selector, sampler = small_models()[1].candidate_selector, Sampler(1.0, 0, CPU)
    generator = torch.Generator().manual_seed(0)
    hidden, logits = torch.randn(3000, 32, generator=generator), torch.randn(3000, 8, generator=generator)
    with torch.no_grad():
        tokens, scores = selector.walk(
            hidden, logits, torch.tensor(3), lambda s: sampler.choose(s.flatten(0, 1)).view(s.shape[:2])
        )
    assert misfit(scores.softmax(-1), tokens) < LEVEL


def test_eval_at_a_temperature_is_seeded_and_has_its_own_line_in_the_card(tmp_path, capsys):
    assert train(tmp_path, steps=2) == 0

    def evaluated(*flags):
        capsys.readouterr()
        assert (
            cli.main(["eval", "--run", str(tmp_path), "--device", "cpu", "--max-prompts", "2", *flags]) == 0
        )
        return capsys.readouterr().out

    first, again, other = (
        json.loads(evaluated("--json", "--temperature", "0.7", "--seed", seed)) for seed in ("1", "1", "2")
    )
    assert (
        first["acceptance_by_position"] == again["acceptance_by_position"] != other["acceptance_by_position"]
    )
    assert (first["temperature"], first["matches_greedy"], first["differences"]) == (0.7, None, [])
    assert "not compared, at temperature 1e-50" in evaluated("--temperature", "1e-50")
    assert "Decoding at temperature 0.7 of 2 prompts" in (tmp_path / "drafter/README.md").read_text()
