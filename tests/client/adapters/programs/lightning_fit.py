"""lightning_fit.py PACKAGE STRATEGY. A single rank also fails, resumes, tests and predicts."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
from torch.utils.data import DataLoader

package, strategy = import_module(sys.argv[1]), sys.argv[2]
counts = {"losses": {}, "inferences": 0}


class Module(package.LightningModule):
    fails_at = None

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        if (self.global_step, index) == self.fails_at:
            del counts["losses"][self.global_step]
            raise MemoryError
        loss = self.layer(batch).square().mean()
        counts["losses"].setdefault(self.global_step, []).append(loss.item())
        return loss

    def validation_step(self, batch):
        counts["inferences"] += 1
        return self.layer(batch).square().mean()

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def teardown(self, stage):
        counts.setdefault("global_step", 0)
        counts["global_step"] = max(counts["global_step"], self.global_step)
        Path(f"counts-{self.global_rank}.json").write_text(json.dumps(counts))


def collate(rows):
    time.sleep(0.02)
    return torch.stack(rows)


def load(batches):
    return DataLoader(torch.randn(batches * 2, 4), batch_size=2, collate_fn=collate)


def make_trainer(callbacks, **options):
    return package.Trainer(
        accelerator="cpu",
        strategy=strategy,
        max_epochs=2,
        accumulate_grad_batches=2,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        **options,
    )


def main():
    callbacks = []
    if "--callback" in sys.argv:
        import stepwatch

        callbacks.append(stepwatch.init("lightning").lightning_callback())
    if strategy != "auto":
        # Each rank's epoch ends in a step of one batch, after a validation in the midst of a step.
        make_trainer(callbacks, devices=2, val_check_interval=1).fit(Module(), load(6), load(4))
        return
    module = Module()
    module.fails_at = (5, 1)
    try:
        make_trainer(list(callbacks)).fit(module, load(10), load(2))
    except MemoryError:
        trainer, [checkpoint] = make_trainer(list(callbacks)), Path("checkpoints").iterdir()
        trainer.fit(module := Module(), load(10), load(2), ckpt_path=checkpoint)
    trainer.test(module, load(2))
    trainer.predict(module, load(3))


if __name__ == "__main__":
    main()
