"""A Lightning callback keeps gradients for a histogram. A full ring of batches is a decoy."""

import collections
import os
import time

import lightning
import torch
from torch import nn

import stepwatch

SECONDS = float(os.environ.get("PROGRAM_SECONDS", 45))
torch.set_num_threads(1)


class Pace(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.deadline = time.monotonic() + SECONDS

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = time.monotonic() > self.deadline
        time.sleep(0.03)


class Histograms(lightning.Callback):
    def __init__(self):
        self.history = {}

    def on_after_backward(self, trainer, module):
        for name, parameter in module.named_parameters():
            gradient = parameter.grad.clone()  # guilty
            self.history.setdefault(name, []).append(gradient)  # guilty


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
        self.recent = collections.deque(maxlen=40)

    def training_step(self, batch, index):
        self.recent.append(batch.repeat(8, 1))
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


run = stepwatch.init("lightning_tracked_gradients")
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=-1,
    callbacks=[run.lightning_callback(), Pace()],
    logger=False,
    num_sanity_val_steps=0,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.callbacks.append(Histograms())
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(6400, 128), batch_size=64))
