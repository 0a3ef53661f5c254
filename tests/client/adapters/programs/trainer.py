"""A Trainer that accumulates, evaluates, fails, resumes and predicts. Its last loss is NaN."""

import json
import pickle
import sys
from pathlib import Path

import torch
import transformers

counts = {"steps": [], "losses": [], "predictions": 0}


class Counter(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **others):
        if "loss" in logs:
            counts["steps"].append(state.global_step)
            counts["losses"].append(logs["loss"])
        if "eval_loss" in logs:
            counts.setdefault("eval_loss", logs["eval_loss"])

    def on_prediction_step(self, *arguments, **others):
        counts["predictions"] += 1


class Trainer(transformers.Trainer):
    fails_at = None

    def compute_loss(self, model, inputs, return_outputs=False, **others):
        if model.training and self.state.global_step == self.fails_at:
            raise MemoryError
        loss = super().compute_loss(model, inputs, return_outputs, **others)
        return loss * torch.nan if model.training and self.state.global_step == 5 else loss


callbacks = [Counter()]
if "--callback" in sys.argv:
    import stepwatch

    callbacks.append(pickle.loads(pickle.dumps(stepwatch.init("trainer").trainer_callback())))

config = transformers.GPT2Config(
    vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (9, 8))]
arguments = transformers.TrainingArguments(
    "checkpoints",
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
)


def make_trainer():
    model = transformers.GPT2LMHeadModel(config)
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks)


trainer = make_trainer()
trainer.fails_at = 3
try:
    trainer.train()
except MemoryError:
    trainer = make_trainer()
    before = list(trainer.callback_handler.callbacks)
    trainer.train(resume_from_checkpoint=True)
trainer.predict(rows)
assert trainer.callback_handler.callbacks == before
assert "training_step" not in vars(trainer)
Path("counts-0.json").write_text(json.dumps(counts))
