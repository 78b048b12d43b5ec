"""Whole training runs side by side: accelerate, transformers' Trainer and Lightning."""

import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race

from .support import cured_by, isolated, needs

DATA = torch.linspace(-1, 1, 32).view(8, 4)


class Augmented(Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return {"x": DATA[index] * random.random() + torch.tensor(np.random.randn(4), dtype=torch.float32)}


class Regression(nn.Sequential):
    def __init__(self, pause):
        super().__init__(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        self.pause = pause

    def forward(self, x):
        self.pause()
        return {"loss": super().forward(x + np.random.rand()).square().mean()}


def assert_four_end_as_they_do_alone(run):
    """Each waits for the others at every batch."""
    alone, barrier = [run(seed, int) for seed in range(4)], threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: run(seed, lambda: barrier.wait(TIMEOUT)), range(4)))
    assert len({weights.sum().item() for weights in alone}) == 4
    assert all(map(torch.equal, together, alone)), "other weights"


@needs("accelerate")
@cured_by("accelerate_state", "other steps")
def test_accelerators_keep_their_own_accumulation():
    from accelerate import Accelerator

    def steps(accelerator, pause=int):
        model, taken = nn.Linear(4, 1), []
        optimiser = torch.optim.SGD(model.parameters())
        optimiser.register_step_post_hook(lambda *_: taken.append(index))
        model, optimiser, loader = accelerator.prepare(model, optimiser, DataLoader(DATA))
        for index, batch in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).sum())
                pause() if index == 1 else None
                optimiser.step()
        return taken

    def every(batches):
        return Accelerator(cpu=True, gradient_accumulation_steps=batches)

    gates = Gate(), Gate()
    got = race(lambda: steps(every(2), gates[0]), gates[0], lambda: steps(every(4), gates[1]), gates[1])
    assert got == ([1, 3, 5, 7], [3, 7]), "other steps"
    gate, first, second = Gate(), every(4), every(4)  # built here, and used elsewhere
    assert race(lambda: steps(first, gate), gate, lambda: steps(second)) == ([3, 7], [3, 7])
    assert steps(Worker(lambda: every(2)).result()) == [1, 3, 5, 7]


@needs("accelerate", "transformers")
@isolated(seconds=400)
def test_four_trainers():
    import transformers

    def run(seed, pause):
        transformers.set_seed(seed)
        model, accumulated = Regression(pause), 1 + seed % 2
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                use_cpu=True,
                seed=seed,
                num_train_epochs=1,
                learning_rate=0.1,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=accumulated,
                dataloader_num_workers=seed // 2,
                dataloader_pin_memory=False,
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
            )
            transformers.Trainer(model, arguments, train_dataset=Augmented()).train()
        return model[0].weight

    assert_four_end_as_they_do_alone(run)


@needs("lightning")
@isolated(seconds=400)
def test_four_lightning_trials():
    import lightning

    class Trial(lightning.LightningModule):
        def __init__(self, pause):
            super().__init__()
            self.model = Regression(pause)

        def training_step(self, batch, index):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(seed, pause):
        lightning.seed_everything(seed)
        trial, quiet = Trial(pause), {"logger": False, "enable_progress_bar": False}
        loader = DataLoader(Augmented(), batch_size=2, shuffle=True, num_workers=seed // 2)
        lightning.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, **quiet).fit(
            trial, loader
        )
        return trial.model[0].weight

    assert_four_end_as_they_do_alone(run)
