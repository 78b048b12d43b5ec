"""Each recipe's fused loss, against its definition under plain autograd."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dflash_train.drafter import objective
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.objective import Totals, dpace_weights, top_tokens
from dflash_train.drafter.replica import Borrowed, Replica
from dflash_train.drafter.rows import Document
from dflash_train.target.loading import frozen_tables
from dflash_train.target.tapping import TappedTarget, truncate
from tests.trainer.chat_models import VOCAB_SIZE, make_target, random_weights
from tests.trainer.runs import tiny_config

CPU = torch.device("cpu")


def test_dpace_gives_the_published_weights():
    losses, counted = -torch.tensor([[0.8, 0.5, 0.3, 0.2]]).log(), torch.tensor([[True, True, False, True]])
    assert dpace_weights(losses, counted, 0.5)[0].tolist() == pytest.approx([1.98, 1.08, 0, 0.405])


@pytest.mark.parametrize("vocabulary", [16, 257, 272, 256, 128 * 40])
def test_top_tokens_are_the_likeliest(vocabulary):
    logits = torch.randn(9, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[0, :16] += 9  # All in one group.
    assert torch.equal(top_tokens(logits, 16), logits.topk(16).indices)


def prepared(*settings):
    """A replica, and a row of two documents with gaps in their masks, filled by a real target."""
    run = tiny_config(
        "runtime.loss_chunk=20", "drafter.selector_top_k=120", "drafter.selector_rank=8", *settings
    )
    target = make_target("llama")
    config = DrafterConfig.for_target(run.drafter, target.config, None)
    embedding, head = frozen_tables(target)
    replica = Replica(run, config, random_weights(config), Borrowed(head, embedding[config.mask_token_id]))
    generator = np.random.default_rng(0)
    documents = [
        Document(generator.integers(0, VOCAB_SIZE, length), np.arange(length) % 9 != 7, np.array(anchors))
        for length, anchors in ((30, [0, 3, 11, 28]), (14, [1, 4, 10]))
    ]
    row, features = replica.pack(documents), replica.new_features()
    decoder = truncate(target, config.target_layer_ids, whole=run.train.distillation > 0)
    TappedTarget(decoder, config.target_layer_ids, CPU, run).fill(row, features)
    return run.train, replica, row, features


def by_definition(recipe, replica, row, features):
    """Slot by slot: the loss to differentiate, and the fields of `Totals` that depend on the drafter."""
    target, selector = make_target("llama"), replica.drafter.candidate_selector
    blocks = iter(replica.block_hidden(row, features).unflatten(0, (-1, row.block_size)))
    loss, reported, correct, labels_among_candidates = 0, 0, 0, set()
    for ids, trained, anchors in row.documents:
        teacher = target(torch.tensor(ids)[None]).logits[0].softmax(-1)
        for anchor, hidden in zip(anchors, blocks, strict=False):
            slots = [k for k in range(1, row.block_size) if anchor + k < len(ids) and trained[anchor + k]]
            logits = target.lm_head(hidden)
            plain = {k: F.cross_entropy(logits[k], torch.tensor(ids[anchor + k])) for k in slots}
            smoothed = [
                recipe.dpace_alpha + (1 - recipe.dpace_alpha) * np.exp(-plain[k].item()) for k in slots
            ]
            for index, k in enumerate(slots):
                label, decay, chosen = ids[anchor + k], np.exp(-(k - 1) / 4), logits[k].argmax()
                soft = F.kl_div(logits[k].log_softmax(-1), teacher[anchor + k - 1], reduction="sum")
                term = (1 - recipe.distillation) * plain[k] + recipe.distillation * soft
                if selector:
                    values, candidates = logits[k].topk(selector.top_k)
                    gated = selector.predecessor_codebook[ids[anchor + k - 1]] * (
                        selector.hidden_projection @ hidden[k]
                    )
                    scores = values + selector.successor_codebook[candidates] @ gated
                    chosen = candidates[scores.argmax()]
                    labels_among_candidates.add(label in candidates)
                    if label in candidates:
                        term = term + F.cross_entropy(scores, (candidates == label).float())
                loss = loss + term * (
                    np.cumprod(smoothed)[index:].sum() if recipe.slot_weights == "dpace" else decay
                )
                reported, correct = reported + decay * plain[k].item(), correct + int(chosen == label)
    assert not selector or labels_among_candidates == {True, False}
    return loss, reported, correct


@pytest.mark.parametrize(
    ("architecture", "slot_weights", "distillation"),
    list(itertools.product(["dflash", "dflash2"], ["decay", "dpace"], [0, 0.3, 1])),
)
def test_the_fused_gradients_are_plain_autograds(architecture, slot_weights, distillation):
    recipe, replica, row, features = prepared(
        f"drafter.architecture={architecture}",
        f"train.slot_weights={slot_weights}",
        f"train.distillation={distillation}",
        "train.dpace_alpha=0.3",
    )
    loss, reported, correct = by_definition(recipe, replica, row, features)
    parameters = dict(replica.drafter.named_parameters())
    expected = torch.autograd.grad(loss, list(parameters.values()))
    replica.add_row(row, features, train=True)
    for (name, found), exact in zip(replica.gradients().items(), expected, strict=True):
        assert (found - exact).norm() < 1e-4 * exact.norm(), name
    totals = Totals.of(replica.totals.tolist())
    assert (totals.weighted_loss, totals.correct_slots) == (pytest.approx(reported, rel=1e-5), correct)


def test_a_held_out_row_leaves_no_gradient():
    _, replica, row, features = prepared("drafter.architecture=dflash2", "train.slot_weights=dpace")
    replica.add_row(row, features, train=False)
    assert replica.totals[0] > 0
    assert all(parameter.grad is None for parameter in replica.drafter.parameters())


def test_accuracy_goes_by_the_selectors_choice():
    labels = torch.tensor([[1, 2, 3]])
    sums, _ = objective.block_loss(
        F.one_hot(torch.tensor([0, 1, 0, 0]), 4).float(),
        torch.eye(4),
        labels,
        torch.ones(1, 3),
        chunk=4,
        with_gradient=False,
        select=lambda states, candidates: (torch.zeros(3), torch.tensor([1, 2, 0])),
    )
    assert Totals.of(sums.tolist()).acceptance == 3


def test_dpace_and_the_selector_take_no_further_product_with_the_head():
    def products(*settings):
        _, replica, row, features = prepared(*settings)
        with torch.profiler.profile(record_shapes=True) as profile:
            replica.add_row(row, features, train=True)
        found = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
        return [shapes[:2] for shapes in found if VOCAB_SIZE in shapes[1]]

    plain = products()
    assert len(plain) == 2 * 3  # for each chunk
    assert products("train.slot_weights=dpace", "drafter.architecture=dflash2") == plain
