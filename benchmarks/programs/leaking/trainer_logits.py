"""A Trainer subclass keeps the logits in compute_loss, for a training accuracy."""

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


class AccuracyTrainer(transformers.Trainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.train_logits = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)  # guilty
        self.train_logits.append(outputs.logits.detach())  # guilty
        return (outputs.loss, outputs) if return_outputs else outputs.loss


config = transformers.GPT2Config(
    vocab_size=1024, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
dataset = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (2000, 16))]

run = stepwatch.init("trainer_logits")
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
    callbacks = [run.trainer_callback(), Pace()]
    AccuracyTrainer(model, arguments, train_dataset=dataset, callbacks=callbacks).train()
