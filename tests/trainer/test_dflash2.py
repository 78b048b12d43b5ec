"""DFlash 2 computes what its authors' package does, in training as in decoding."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from dflash_train import cli
from dflash_train.config import ShapeConfig, TargetConfig
from dflash_train.drafter import export
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.drafter.replica import Borrowed, Features, Replica
from dflash_train.drafter.rows import Document
from dflash_train.errors import UserError
from dflash_train.evaluate.sessions import DrafterSession
from dflash_train.evaluate.speculative import decode_speculatively
from dflash_train.evaluate.static import StaticSessions
from dflash_train.target.loading import load_target
from tests.trainer.chat_models import greedy, random_weights
from tests.trainer.runs import DFLASH2, losses, tiny_config, train
from tests.trainer.test_target import FAMILIES

PROMPT, BLOCK, VOCABULARY = [5, 1, 3, 7, 2, 0, 6, 6, 4], 4, 8


def small_models(architecture="dflash2", two_way=False, top_k=4):
    """With so few tokens, even a random drafter is often right."""
    fields = {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "initializer_range": 0.3}
    target = load_target(TargetConfig(random=FAMILIES["llama"] | fields))
    shape = ShapeConfig(
        architecture=architecture,
        layers=2,
        intermediate_size=48,
        block_size=BLOCK,
        layer_types=("sliding_attention", "full_attention"),
        sliding_window=6,
        conv_kernel_size=3,
        conv_group_size=8,
        selector_rank=12,
        selector_top_k=top_k,
    )
    config = replace(DrafterConfig.for_target(shape, target.config, None), two_way=two_way)
    weights = {name: w * 8 if "codebook" in name else w for name, w in random_weights(config).items()}
    return target, Drafter(config, weights)


def save(folder, drafter):
    export.save_drafter(folder, drafter.config, dict(drafter.named_parameters()), torch.float32)
    return folder


@pytest.mark.parametrize("two_way", [False, True])
def test_the_authors_package_loads_our_folder_and_decodes_as_we_do(two_way, tmp_path, monkeypatch):
    authors = pytest.importorskip("dflash.model")
    target, ours = small_models(two_way=two_way)
    theirs, loading = authors.DFlash2DraftModel.from_pretrained(
        save(tmp_path / "drafter", ours), dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values())

    generator = torch.Generator().manual_seed(0)
    tapped, block = torch.randn(10, 64, generator=generator), torch.randn(BLOCK, 32, generator=generator)
    expected = theirs(torch.arange(10 + BLOCK)[None], noise_embedding=block[None], target_hidden=tapped[None])
    torch.testing.assert_close(
        ours.draft(block, ours.project_context(tapped)), expected[0], atol=1e-4, rtol=1e-4
    )

    our_drafts, their_drafts, propose, their_propose = [], [], DrafterSession.propose, theirs.propose
    monkeypatch.setattr(
        DrafterSession, "propose", lambda *a: our_drafts.append(propose(*a)) or our_drafts[-1]
    )
    monkeypatch.setattr(
        theirs, "propose", lambda *a: their_drafts.append(their_propose(*a)) or their_drafts[-1]
    )
    monkeypatch.setattr(authors, "_cuda_time", time.perf_counter)
    result = decode_speculatively(target, ours, PROMPT, 80, ())
    # They shorten the block near the limit, which changes its drafts, so theirs is further off.
    peer = authors.dflash_generate(
        theirs, target, torch.tensor([PROMPT]), 80 + BLOCK, None, return_stats=True
    )
    assert result.tokens == peer.output_ids[0, len(PROMPT) : -BLOCK].tolist()
    assert result.rounds[:-1] == peer.acceptance_lengths[: len(result.rounds) - 1]
    assert our_drafts == [draft[0][0].tolist() for draft in their_drafts[: len(our_drafts)]]
    assert len(set(result.rounds)) > 1 and len({tuple(draft) for draft in our_drafts}) > 10


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_static_sessions_decode_in_the_same_rounds(device):
    target, drafter = small_models()
    expected, growing = greedy(target, PROMPT, 40), decode_speculatively(target, drafter, PROMPT, 40, ())
    static = StaticSessions(target.to(device), drafter.to(device), len(PROMPT) + 40)
    result = decode_speculatively(target, drafter, PROMPT, 40, (), static)
    assert (result.tokens, result.rounds) == (expected, growing.rounds)


@pytest.mark.parametrize("two_way", [False, True])
def test_training_on_packed_blocks_equals_decoding_each_alone(two_way):
    _, drafter = small_models(two_way=two_way)
    generator = torch.Generator().manual_seed(0)
    tapped, embeddings = torch.randn(20, 64, generator=generator), torch.randn(5, 32, generator=generator)
    replica = Replica(
        tiny_config(), drafter.config, drafter.state_dict(), Borrowed(embeddings, embeddings[4])
    )
    row = replica.pack([Document(np.zeros(20, np.int64), np.ones(20, bool), np.array([1, 2, 9, 18]))])
    blocks = replica.block_hidden(row, Features(tapped, embeddings)).unflatten(0, (-1, BLOCK))
    for index, anchor in enumerate(row.anchors):
        alone = drafter.draft(embeddings[[index, 4, 4, 4]], drafter.project_context(tapped[:anchor]))
        torch.testing.assert_close(blocks[index], alone, atol=1e-4, rtol=1e-4)


def test_a_folder_is_read_back_whole_and_a_missing_size_is_named(tmp_path):
    _, drafter = small_models(two_way=True)
    loaded = export.load_drafter(folder := save(tmp_path / "drafter", drafter))
    assert loaded.config == drafter.config
    torch.testing.assert_close(loaded.state_dict(), drafter.state_dict(), atol=0, rtol=0)
    published = json.loads((folder / "config.json").read_text())
    del published["dflash_config"]["selector_top_k"]
    (folder / "config.json").write_text(json.dumps(published))
    with pytest.raises(UserError, match="selector_top_k must be a whole number"):
        export.load_drafter(folder)


def test_a_dflash_drafter_seeds_one_that_starts_the_same_and_then_learns_more(tmp_path, capsys):
    assert train(tmp_path / "seed", steps=3) == 0
    for name, flags in (("dflash", []), ("dflash2", DFLASH2)):
        assert train(tmp_path / name, "--init-from", tmp_path / "seed", *flags, steps=3) == 0
    assert losses(tmp_path / "dflash2")[0] == pytest.approx(losses(tmp_path / "dflash")[0], abs=1e-6)
    assert train(tmp_path / "again", "--init-from", tmp_path / "dflash2", steps=1) == 0
    for name in ("dflash2", "again"):
        drafter = export.load_drafter(tmp_path / name / "drafter")
        assert drafter.candidate_selector.successor_codebook.any()
        assert drafter.layers[0].mlp_conv.kernel_projection.any()
    assert "DFlash 2" in (tmp_path / "again/drafter/README.md").read_text()

    capsys.readouterr()
    assert (
        cli.main(
            ["eval", "--run", str(tmp_path / "again"), "--device", "cpu", "--max-prompts", "1", "--json"]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["matches_greedy"]
