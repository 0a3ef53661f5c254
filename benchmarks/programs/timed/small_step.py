"""A small model that trains when it is told to: small_step.py FRAMEWORK WAY FOLDER."""

import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

framework, way, folder = sys.argv[1:]
BATCH, WIDTH, CLASSES, FOREVER = 32, 64, 10, 10**7


class Turns:
    """Reads a number of steps from one pipe, and writes what they cost to another."""

    def __init__(self):
        self.asked = Path(folder, "asked").open()  # noqa: SIM115
        self.told = Path(folder, "told").open("w", buffering=1)  # noqa: SIM115
        self.left = self.steps = 0

    def count_step(self):
        self.left -= 1
        if self.left > 0:
            return
        if self.steps:
            print(json.dumps((time.perf_counter() - self.start) / self.steps), file=self.told)
        self.left = self.steps = int(self.asked.readline() or 0)
        if not self.steps:
            sys.exit(0)
        self.start = time.perf_counter()


def join():
    import stepwatch

    return stepwatch.init(f"{framework}-{way}")


def make_model_and_data():
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    batch = {"x": torch.randn(BATCH, WIDTH), "labels": torch.randint(CLASSES, (BATCH,))}
    return model, batch


def load(batch):
    from torch.utils.data import DataLoader

    return DataLoader(range(FOREVER), batch_size=None, collate_fn=lambda _: batch)


def train_pytorch():
    import torch

    model, batch = make_model_and_data()
    optimizer, loader = torch.optim.SGD(model.parameters(), 1e-4), load(batch)
    step, log = nullcontext, lambda loss: None
    if way in ("step", "iterate"):
        run = join()
        log = lambda loss: run.log(loss=loss)  # noqa: E731
        step, loader = (run.step, loader) if way == "step" else (step, run.iterate(loader))
    elif way == "wandb":
        import wandb

        run = wandb.init(dir=folder)
        log = lambda loss: run.log({"loss": loss})  # noqa: E731
    elif way == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        step = lambda: traceml_ai.trace_step(model)  # noqa: E731
    for batch in loader:
        with step():
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["labels"])
            loss.backward()
            optimizer.step()
            log(loss)
        turns.count_step()


def train_lightning():
    import lightning
    import torch

    model, batch = make_model_and_data()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            turns.count_step()
            return torch.nn.functional.cross_entropy(model(batch["x"]), batch["labels"])

        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), 1e-4)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [join().lightning_callback()] if way == "callback" else []
    lightning.Trainer(max_epochs=1, callbacks=callbacks, **quiet).fit(Module(), load(batch))


def train_trainer():
    import torch
    from transformers import Trainer, TrainingArguments

    layers, batch = make_model_and_data()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, x, labels):
            turns.count_step()
            return {"loss": torch.nn.functional.cross_entropy(self.layers(x), labels)}

    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, per_device_train_batch_size=1, use_cpu=True, **quiet)
    callbacks = [join().trainer_callback()] if way == "callback" else []
    Trainer(Model(), arguments, lambda _: batch, range(10**6), callbacks=callbacks).train()


def train_keras():
    import keras
    import tensorflow as tf

    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(CLASSES, "softmax")]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    batch = tf.random.normal((BATCH, WIDTH)), tf.zeros(BATCH)
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: turns.count_step())
    ]
    callbacks += [join().keras_callback()] if way == "callback" else []
    data = tf.data.Dataset.from_tensors(batch).repeat()
    model.fit(data, steps_per_epoch=FOREVER, callbacks=callbacks, verbose=0)


os.chdir(folder)
turns = Turns()
globals()[f"train_{framework}"]()
