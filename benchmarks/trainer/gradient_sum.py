"""How much is lost by adding up a step's gradients in bfloat16, beside what computing them in it loses.

A step of 32 rows, as in the large presets, on the tiny target and a CPU. All rows are added on one thread,
which is the worst case.
"""

import torch

from dflash_train import config
from dflash_train.corpus import load_corpus
from dflash_train.devices import Placement
from dflash_train.devices.processes import World
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import initial_weights
from dflash_train.target.loading import load_text_config
from dflash_train.training.steps import Trainer


def row_gradients(dtype: str) -> torch.Tensor:
    """[rows, parameters]"""
    changes = {
        "train": {"batch_size": 32},
        "runtime": {"row_anchors": 24, "compile_mode": "none", "dtype": dtype},
    }
    run = config.RunConfig.from_settings(config.merge(config.read_preset("tiny"), changes))
    shape = DrafterConfig.for_target(run.drafter, load_text_config(run.target), None)
    cpu, corpus = [torch.device("cpu")], load_corpus(run, None, shape.vocab_size)
    trainer = Trainer(run, shape, initial_weights(shape, 0), corpus, Placement(cpu, cpu), World())
    (target,), (replica,), job = trainer.targets, trainer.replicas, next(trainer.schedule.jobs())
    gradients = []
    for plan in job.rows:
        row, features = replica.pack(trainer.schedule.documents(job, plan)), replica.new_features()
        target.fill(row, features)
        replica.reset()
        replica.add_row(row, features, train=True)
        gradients.append(torch.cat([gradient.flatten() for gradient in replica.gradients().values()]))
    return torch.stack(gradients)


if __name__ == "__main__":
    exact, rows = row_gradients("float32").sum(0), row_gradients("bfloat16")
    for name, total in (("float32", rows.float().sum(0)), ("bfloat16", sum(rows[1:], rows[0]))):
        error = (total - exact).norm() / exact.norm()
        print(f"{len(rows)} rows computed in bfloat16 and added in {name}: off by {error:.2%} of the norm")
