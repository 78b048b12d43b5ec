from collections import Counter

import numpy as np

from dflash_train.corpus import Corpus, Subset, load_corpus
from dflash_train.data.toy import synthetic
from dflash_train.drafter.rows import Padding, round_up
from dflash_train.training.schedule import Schedule, deal
from tests.trainer.runs import tiny_config


def schedule_of(*settings):
    run = tiny_config("data.synthetic_samples=50", "train.epochs=2", *settings)
    return Schedule(run, load_corpus(run, None, 128))


def visits(jobs):
    return [visit for job in jobs if job.train for row in job.rows for visit in row.visits]


def test_every_sample_is_visited_once_an_epoch():
    assert Counter(visits(schedule_of().jobs())) == Counter(
        (n, epoch) for n in range(45) for epoch in range(2)
    )


def test_a_step_follows_from_the_seed_and_its_number():
    assert list(schedule_of().jobs(after=9)) == [job for job in schedule_of().jobs() if job.step > 9]
    assert visits(schedule_of("train.seed=1").jobs()) != visits(schedule_of().jobs())


def test_anchors_are_drawn_afresh_each_epoch_but_not_for_held_out_samples():
    schedule = schedule_of("train.anchors=4", "output.eval_every=5")
    drawn = {True: set(), False: set()}
    for job in schedule.jobs():
        for row in job.rows:
            drawn[job.train] |= {
                (d.input_ids.tobytes(), d.anchors.tobytes()) for d in schedule.documents(job, row)
            }
    assert (len(drawn[True]), len(drawn[False])) == (2 * 45, 5)
    assert not {ids for ids, _ in drawn[True]} & {ids for ids, _ in drawn[False]}


def test_ragged_rows_fit_are_nearly_all_real_and_share_out_evenly():
    run = tiny_config(
        "data.max_length=3072",
        "runtime.row_tokens=3072",
        "train.anchors=512",
        "runtime.row_anchors=512",
        "train.batch_size=32",
    )
    dataset = synthetic(128, 320, min_length=100, max_length=3072)
    schedule = Schedule(run, Corpus(Subset(dataset), Subset(dataset, np.arange(0)), ""))
    rows = [row for job in schedule.jobs() for row in job.rows]
    real = np.array([(row.tokens, row.anchors) for row in rows])
    assert (real <= (3072, 512)).all()
    computed = np.array([Padding(128, 8, 9).padded(*sizes) for sizes in real])
    assert (real.sum(axis=0) / computed.sum(axis=0) > 0.9).all()
    assert dataset.lengths.sum() / sum(round_up(length, 128) for length in dataset.lengths) > 0.9
    for job in schedule.jobs():
        shares = [sum(row.anchors for to, row in deal(job.rows, 3) if to == worker) for worker in range(3)]
        assert sum(shares) == sum(row.anchors for row in job.rows)
        assert max(shares) - min(shares) <= 512
