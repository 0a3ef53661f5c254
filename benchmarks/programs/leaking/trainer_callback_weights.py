"""A Trainer callback copies the embeddings at every step, to plot their drift later."""

import os
import tempfile
import time

import torch
import transformers

import stepwatch

SECONDS = float(os.environ.get("PROGRAM_SECONDS", 45))
torch.set_num_threads(1)


class Pace(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **others):
        self.deadline = time.monotonic() + SECONDS

    def on_step_end(self, args, state, control, **others):
        control.should_training_stop = time.monotonic() > self.deadline
        time.sleep(0.04)


class Drift(transformers.TrainerCallback):
    def __init__(self):
        self.snapshots = {}
        self.norms = []

    def on_step_end(self, args, state, control, model=None, **others):
        weight = model.get_input_embeddings().weight.detach()
        self.norms.append(weight.norm().item())
        self.snapshots[state.global_step] = weight.numpy().copy()  # guilty


config = transformers.GPT2Config(
    vocab_size=1024, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
dataset = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (2000, 16))]

run = stepwatch.init("trainer_callback_weights")
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=1_000_000,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    callbacks = [Drift(), run.trainer_callback(), Pace()]
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=callbacks).train()
