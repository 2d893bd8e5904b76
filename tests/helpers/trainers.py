"""Rows for transformers' Trainer, short runs of it, and their gradients."""

import torch
import transformers

from tests.helpers.support import DEVICE, gradients, ragged_batch, without

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(95))]
TOKENIZER = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})


def examples(*lengths, **options):
    return [dict(TOKENIZER(" ".join(WORDS[5 : 5 + length]), **options)) for length in lengths]


def masked_rows(count=8):
    batch = without(ragged_batch([19, 5, 9, 12] * (count // 4)), "token_type_ids")
    batch["labels"][:, 0], batch["labels"][:, 1] = -100, 7  # The flattening collator drops each first label.
    lengths = batch["attention_mask"].sum(1)
    return [{name: value[row, : lengths[row]].tolist() for name, value in batch.items()} for row in range(count)]


class FirstGradients(transformers.TrainerCallback):
    found = None

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.found = self.found or {name: gradient.clone() for name, gradient in gradients(model).items()}


def train(model, folder, rows, collator=None, resume=None, metrics=None, **changes):
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.1, "optim": "sgd"}
    settings |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, use_cpu=DEVICE.type == "cpu", **settings | changes),
        collator or transformers.DataCollatorForTokenClassification(TOKENIZER),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=metrics,
        callbacks=[first := FirstGradients()],
    )
    trainer.train(resume)
    trainer.losses = torch.tensor([line["loss"] for line in trainer.state.log_history if "loss" in line])
    trainer.first_gradients = first.found
    return trainer
