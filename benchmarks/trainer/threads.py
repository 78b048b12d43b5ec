"""5+3 threads on one card over ragged data, beside what the target and the drafter allow when timed alone."""

import itertools
import time

from common import (
    DEVICE,
    GIB,
    graphs_compiled,
    ragged_corpus,
    serve,
    settings_for,
    synchronise,
    timed,
    wait_for_turn,
)
from roles import rehearse_target
from step import rehearse

import torch_threadsafe
from dflash_train.devices import Placement
from dflash_train.devices.processes import World
from dflash_train.drafter.model import initial_weights
from dflash_train.training.steps import Trainer

BATCH, STEPS_ALONE = 3, 10


def time_alone(trainer):
    """Seconds a token for the target, an anchor for the drafter, and a step for the update."""
    schedule, replica = trainer.schedule, trainer.replicas[0]
    jobs = list(itertools.islice(schedule.jobs(), STEPS_ALONE))
    rows = [replica.pack(schedule.documents(job, plan)) for job in jobs for plan in job.rows]
    features = replica.new_features()
    replica.warm_up()  # The memory of this thread's stream is new.
    target = timed(lambda: [trainer.targets[0].fill(row, features) for row in rows])[1]
    drafter = timed(lambda: [replica.add_row(row, features, train=True) for row in rows])[1]
    gradients = [other.gradients() for other in trainer.replicas]
    updates = [
        timed(lambda: trainer.optimiser.step(gradients, *replica.totals[:2], 0.0))[1] for _ in range(3)
    ]
    anchors = sum(plan.anchors for job in jobs for plan in job.rows)
    return target / sum(job.tokens for job in jobs), drafter / anchors, min(updates)


def measure(size, steps):
    torch_threadsafe.install()
    steps = int(steps)
    settled = min(50, steps // 3)
    run, config = settings_for(size, train={"batch_size": BATCH, "max_steps": steps, "learning_rate": 1e-4})
    rehearse(run, config)
    rehearse_target(run)
    wait_for_turn()
    placement = Placement([DEVICE] * 5, [DEVICE] * 3)
    trainer = Trainer(
        run, config, initial_weights(config, 0, DEVICE), ragged_corpus(run, config), placement, World()
    )
    queued = []
    for step in trainer.steps():
        queued.append(step)
        if step.number == 1:
            graphs = graphs_compiled()
        if step.number == settled:
            step.arrived.hold_host()
            start = time.perf_counter()
    synchronise()
    seconds, recompiles = time.perf_counter() - start, graphs_compiled() - graphs
    records = [step.record() for step in queued]

    def total(key, first=settled):
        return sum(record[key] for record in records[first:])

    per_token, per_anchor, per_update = time_alone(trainer)
    allowed = per_token * total("tokens") + per_anchor * total("anchors") + per_update * (steps - settled)
    reserved = [record.get("reserved_bytes", 0) / GIB for record in records]
    return {
        "steps": [settled, steps],
        "batch": BATCH,
        "tokens_per_second": total("tokens") / seconds,
        "allowed_tokens_per_second": total("tokens") / allowed,
        "reserved_gib": [reserved[settled - 1], reserved[-1]],
        "recompiles": recompiles,
        "real_target_tokens": total("tokens", 0) / total("target_padded_tokens", 0),
        "real_drafter_tokens": total("tokens", 0) / total("drafter_padded_tokens", 0),
        "real_anchors": total("anchors", 0) / total("padded_anchors", 0),
        "loss": [records[0]["loss"], records[-1]["loss"]],
        "skipped": total("skipped", 0),
        "host_ms_a_step": {
            role: 1000 * total(f"{role}_host_seconds") / (steps - settled)
            for role in ("target", "drafter", "update")
        },
    }


if __name__ == "__main__":
    serve(measure)
