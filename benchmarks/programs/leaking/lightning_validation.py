"""Validation keeps its predictions across epochs. Training clears its own, as it should."""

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

    def on_validation_batch_end(self, *arguments):
        time.sleep(0.03)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(32, 1536)
        self.train_logits, self.predictions = [], []

    def training_step(self, batch, index):
        logits = self.net(batch)
        self.train_logits.append(logits.detach())
        return logits.square().mean()

    def on_train_epoch_end(self):
        self.train_logits.clear()

    def validation_step(self, batch, index):
        logits = self.net(batch)
        probabilities = logits.softmax(dim=1)  # guilty
        self.predictions.append(probabilities)  # guilty

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


run = stepwatch.init("lightning_validation")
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
training = torch.utils.data.DataLoader(torch.randn(20 * 64, 32), batch_size=64)
validation = torch.utils.data.DataLoader(torch.randn(8 * 64, 32), batch_size=64)
trainer.fit(Model(), training, validation)
