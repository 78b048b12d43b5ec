"""The network, the packed row and the loss compute what DFlash defines."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from dflash_train.devices.processes import World
from dflash_train.drafter import export
from dflash_train.drafter.model import to_published
from dflash_train.drafter.objective import Totals, block_loss
from dflash_train.drafter.replica import Borrowed, Features, Replica
from dflash_train.drafter.rows import Document, Padding, default_gamma, draw_anchors, pack_row
from dflash_train.optimiser import ShardedAdamW
from tests.trainer.runs import tiny_config

REFERENCE = Path(__file__).parent / "reference"


class Reference:
    def __init__(self, kind, *settings, device="cpu"):
        self.expected = expected = load_file(REFERENCE / kind / "expected.safetensors", device=device)
        config = export.load_config(REFERENCE / kind)
        weights = {name: w.to(device) for name, w in export.load_weights(REFERENCE / kind, config).items()}
        borrowed = Borrowed(expected["lm_head"], expected["embedding"][config.mask_token_id])
        self.replica = Replica(tiny_config("runtime.loss_chunk=50", *settings), config, weights, borrowed)
        self.document = Document(
            *(
                tensor.cpu().numpy()
                for tensor in (expected["input_ids"], expected["loss_mask"].bool(), expected["anchors"])
            )
        )

    def inputs(self, documents=None, tapped=None):
        row = self.replica.pack(documents or [self.document])
        tapped = self.expected["tapped_states"] if tapped is None else tapped
        return row, Features(
            F.pad(tapped, (0, 0, 0, row.tokens - len(tapped))), self.expected["embedding"][row.anchor_ids]
        )

    def hidden(self, *arguments, **options):
        return self.replica.block_hidden(*self.inputs(*arguments, **options)).detach().unflatten(0, (-1, 16))

    def assert_reproduced(self):
        expected = self.expected
        assert_close(self.hidden()[: len(expected["anchors"])], expected["block_hidden"])
        self.replica.add_row(*self.inputs(), train=True)
        totals = Totals.of(self.replica.totals.tolist())
        assert totals.loss == pytest.approx(expected["loss"].item(), abs=1e-4)
        gradients = {
            f"grad.{name}": g / totals.weight for name, g in to_published(self.replica.gradients()).items()
        }
        assert_close(
            gradients, {name: tensor for name, tensor in expected.items() if name.startswith("grad.")}
        )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture(params=["full", "sliding"])
def reference(request):
    return Reference(request.param)


def test_reproduces_the_reference_states_loss_and_gradients(reference):
    reference.assert_reproduced()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "block_lists"), [("full", "create_block_mask"), ("sliding", "direct")])
def test_reproduces_the_reference_through_compiled_flex_attention(kind, block_lists):
    settings = "runtime.compile_mode=default", f"runtime.block_lists={block_lists}"
    Reference(kind, *settings, device="cuda").assert_reproduced()


@pytest.mark.gpu
def test_a_row_and_an_update_never_wait_for_the_device():
    reference = Reference(
        "sliding", "runtime.compile_mode=default", "runtime.block_lists=direct", device="cuda"
    )
    replica, inputs = reference.replica, reference.inputs()
    optimiser = ShardedAdamW(
        tiny_config(), replica.drafter.state_dict(), [replica.device], torch.float32, World()
    )
    try:
        for mode in ("default", "error"):  # Compiling and tuning, the first time, do wait.
            torch.cuda.set_sync_debug_mode(mode)
            replica.add_row(*inputs, train=True)
            optimiser.step([replica.gradients()], replica.totals[0], replica.totals[1], 1e-3)
            replica.reset()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimiser.updates == 2


def test_a_block_sees_the_context_up_to_its_anchor_and_no_further(reference):
    block, anchor = 2, reference.document.anchors[2]
    for first_changed, is_seen in ((anchor, False), (anchor - 1, True)):
        tapped = reference.expected["tapped_states"].clone()
        tapped[first_changed:] = tapped[first_changed:].flip(1)
        assert torch.equal(reference.hidden(tapped=tapped)[block], reference.hidden()[block]) != is_seen


def test_packing_and_padding_change_no_block(reference):
    expected, document = reference.expected, reference.document
    other = Document(document.input_ids[:13][::-1], np.ones(13, bool), np.array([0, 5, 11]))
    reference.replica.padding = Padding(tokens=128, blocks=32)
    hidden = reference.hidden(
        [other, document], torch.cat([expected["tapped_states"][-13:], expected["tapped_states"]])
    )
    assert_close(hidden[3 : 3 + len(document.anchors)], expected["block_hidden"])
    assert hidden.isfinite().all()


def test_decoding_one_block_equals_training_on_it(reference):
    expected, drafter = reference.expected, reference.replica.drafter
    for anchor, wanted in zip(expected["anchors"].tolist(), expected["block_hidden"], strict=True):
        block = expected["embedding"][
            [expected["input_ids"][anchor].item()] + [drafter.config.mask_token_id] * 15
        ]
        assert_close(
            drafter.draft(block, drafter.project_context(expected["tapped_states"][:anchor])), wanted
        )


def test_labels_skip_untrained_tokens_and_stay_inside_their_document():
    first = Document(np.arange(10, 16), np.array([0, 1, 1, 0, 1, 1], bool), np.array([1, 4]))
    second = Document(np.arange(20, 23), np.ones(3, bool), np.array([0]))
    row = pack_row([first, second], 4, 7.0, Padding(blocks=4))
    assert np.where(row.weights > 0, row.labels, 0).tolist() == [
        [12, 0, 14],
        [15, 0, 0],
        [21, 22, 0],
        [0, 0, 0],
    ]
    assert row.anchor_ids[:3].tolist() == [11, 14, 20]
    assert row.positions[9:21].tolist() == [1, 2, 3, 4, 4, 5, 6, 7, 0, 1, 2, 3]


def test_position_decay_has_the_papers_values():
    assert [default_gamma(size) for size in (8, 10, 16)] == [4, 5, 7]
    row = pack_row([Document(np.arange(20), np.ones(20, bool), np.array([0]))], 16, 7.0, Padding())
    assert row.weights[0, [0, 1, 7, 14]] == pytest.approx([1, 0.867, 0.368, 0.135], abs=1e-3)


def test_anchors_are_distinct_sorted_candidates():
    mask, generator = np.array([0, 1, 1, 1, 0, 1, 0, 1, 1, 1], bool), np.random.default_rng(0)
    assert draw_anchors(mask, 9, generator).tolist() == [1, 2, 7, 8]
    draws = {tuple(draw_anchors(mask, 3, generator)) for _ in range(50)}
    assert draws == {(1, 2, 7), (1, 2, 8), (1, 7, 8), (2, 7, 8)}


def test_acceptance_counts_only_the_leading_run_of_correct_slots():
    drafted = torch.tensor([[0, 1, 2, 3], [0, 1, 0, 3], [0, 1, 2, 3]])
    labels, weights = torch.tensor([[1, 2, 3]] * 3), torch.tensor([[1.0] * 3, [1.0] * 3, [0.0] * 3])
    sums, _ = block_loss(
        F.one_hot(drafted.flatten()).float(), torch.eye(4), labels, weights, chunk=4, with_gradient=False
    )
    totals = Totals.of(sums.tolist())
    assert (totals.acceptance, totals.accuracy) == ((4 + 2) / 2, 5 / 6)
    assert totals.accepted_up_to == (2, 1, 1)
