"""Other rare words in each visit to a sample."""

import shutil

import numpy as np
import pytest
import torch

from dflash_train.corpus import Corpus, Subset
from dflash_train.data.dataset import Sample
from dflash_train.data.toy import synthetic
from dflash_train.training.renaming import Renaming
from dflash_train.training.schedule import Schedule
from tests.trainer.runs import ONE_AND_ONE, assert_same_run, losses, on_target, tiny_config, train

START, WHO, WHAT, ANSWER = range(4)
NAMES, THINGS, OWN_WORDS = range(1000, 1100), range(2000, 2100), range(3000, 3100)
TRAINED = np.arange(11) >= 6
SAMPLES = [
    Sample(torch.tensor([START, WHO, name, WHAT, thing, ANSWER, thing, WHO, own, WHO, name]), TRAINED)
    for name, thing, own in zip(NAMES, THINGS, OWN_WORDS, strict=True)
]


def renamed(chance, samples=SAMPLES):
    renaming, generator = Renaming(samples, chance), np.random.default_rng(0)
    before = np.stack([sample.input_ids.numpy() for sample in samples])
    return before, np.stack([renaming(ids, TRAINED, generator) for ids in before])


def test_a_rare_word_of_the_prompt_changes_throughout_to_one_that_can_stand_there():
    before, after = renamed(1.0)
    assert (after[:, [2, 4]] == after[:, [10, 6]]).all()
    assert set(after[:, 2]) <= {*NAMES, *OWN_WORDS} and set(after[:, 4]) <= set(THINGS)
    assert (after != before)[:, [2, 4]].mean() > 0.9
    assert not (after != before)[:, [0, 1, 3, 5, 7, 8, 9]].any()


def test_the_setting_is_each_words_chance():
    before, after = renamed(0.3)
    assert (after != before)[:, [2, 4]].mean() == pytest.approx(0.3, abs=0.1)


def test_a_few_samples_have_no_rare_word():
    assert np.array_equal(*renamed(1.0, SAMPLES[:5]))


def test_each_epoch_has_other_words_and_the_same_anchors_and_held_out_samples_stay_as_they_are():
    samples = Subset(synthetic(5000, 200, max_length=32))

    def documents(*settings):
        run = tiny_config("train.batch_size=200", "train.max_steps=2", "output.eval_every=0", *settings)
        schedule = Schedule(run, Corpus(samples, samples, ""))
        return [
            {
                v.sample: d
                for row in job.rows
                for v, d in zip(row.visits, schedule.documents(job, row), strict=True)
            }
            for job in schedule.jobs()
        ]

    def same(field, left, right):
        return all(np.array_equal(getattr(left[key], field), getattr(right[key], field)) for key in left)

    plain, changed = documents(), documents("train.renaming=0.5")
    assert not same("input_ids", changed[0], plain[0]) and not same("input_ids", changed[0], changed[1])
    assert same("anchors", changed[0], plain[0]) and same("input_ids", changed[2], plain[2])


def test_losses_do_not_depend_on_the_threads_or_on_a_resume(tmp_path):
    target = on_target("llama", vocab_size=5000, intermediate_size=64)
    flags = [*target, "--set", "train.renaming=0.5", "--checkpoint-every", 2]
    assert train(tmp_path / "plain", *target, steps=4) == 0
    assert train(tmp_path / "whole", *flags, steps=4) == 0
    assert losses(tmp_path / "whole")[-1] != pytest.approx(losses(tmp_path / "plain")[-1], abs=1e-4)
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(max((tmp_path / "cut/checkpoints").iterdir()))
    assert train(tmp_path / "cut", *flags, *ONE_AND_ONE, "--resume", steps=4) == 0
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
