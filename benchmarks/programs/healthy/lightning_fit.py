"""Lightning collects outputs, and clears them at the end of each epoch."""

import os
import time

import lightning
import torch
from torch import nn

import stepwatch

SECONDS = float(os.environ.get("PROGRAM_SECONDS", 60))
torch.set_num_threads(1)


class Pace(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.deadline = time.monotonic() + SECONDS

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = time.monotonic() > self.deadline
        time.sleep(0.005)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(32, 512)
        self.outputs = []

    def training_step(self, batch, index):
        logits = self.net(batch)
        self.outputs.append(logits.detach())
        return logits.square().mean()

    def on_train_epoch_end(self):
        self.log("mean", torch.cat(self.outputs).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


run = stepwatch.init("lightning_fit")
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
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(400 * 64, 32), batch_size=64))
