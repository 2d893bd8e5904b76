"""Fine-tuning on real sentences, beside Trainer. Every time includes tokenising, loading the model and saving it."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.hub import skip_without
from benchmarks.rehearsal import sized
from mlmfast.cli.demo_run import MODEL
from mlmfast.labels.labelled import read_labelled
from mlmfast.settings import LabelOptions, Task


def test_finetune(benchmark: Any, setup: Setup, labelled_file: Path, tmp_path: Path) -> None:
    """One epoch at 64 texts a step. Neither evaluates, but for the single text that mlmfast is given.

    Both load the model and its tokenizer from a folder, so that the hub's answers are in nobody's time.
    """
    skip_without(MODEL)
    checkpoint = tmp_path / "checkpoint"
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(MODEL).save_pretrained(checkpoint)
    records = read_labelled([labelled_file], LabelOptions(), Task.CLASSIFY).records[: sized(12_800, 8)]
    labels = sorted({own.label for own in records})
    rows = [f"{json.dumps({'text': own.text, 'label': own.label})}\n" for own in records]
    (data := tmp_path / "data.jsonl").write_text("".join(rows))
    (held_out := tmp_path / "held.jsonl").write_text(json.dumps({"text": "Held out.", "label": labels[0]}))

    def ours() -> None:
        with tempfile.TemporaryDirectory(dir=tmp_path) as output:
            options = {"epochs": 1, "batch_size": 64, "lr": 3e-4, "eval_data": held_out, "eval_every": 10**6}
            place = {"device": str(setup.device), "precision": setup.precision}
            mlmfast.finetune(checkpoint, data, output, task="classify", **options, **place)

    def encoded(tokenizer: Any) -> list[list[int]]:
        return tokenizer([own.text for own in records], truncation=True, max_length=512).input_ids

    def stock(strategy: str) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=len(labels))
        examples = [
            {"input_ids": ids, "label": labels.index(own.label)}
            for ids, own in zip(encoded(tokenizer), records, strict=True)
        ]
        arguments = transformers.TrainingArguments(
            tmp_path / "stock",
            per_device_train_batch_size=64,
            num_train_epochs=1,
            learning_rate=3e-4,
            weight_decay=0.01,
            train_sampling_strategy=strategy,
            bf16=setup.dtype == torch.bfloat16,
            use_cpu=setup.device.type == "cpu",
            dataloader_pin_memory=setup.device.type == "cuda",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        trainer.save_model()

    contenders = {
        "mlmfast finetune": lambda: Contender(ours),
        "Trainer": lambda: Contender(lambda: stock("random")),
        "Trainer, batches grouped by length": lambda: Contender(lambda: stock("group_by_length")),
    }
    title = f"Fine-tuning: BERT-tiny, {len(records):,} texts of {labelled_file.name}, {setup.precision}"
    tokens = sum(map(len, encoded(transformers.AutoTokenizer.from_pretrained(checkpoint))))
    compare(benchmark, setup, title, contenders, tokens=tokens)
