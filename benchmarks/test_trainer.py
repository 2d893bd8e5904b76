"""transformers' Trainer end to end, with ours and with stock, beside the bare step of each."""

import copy
import statistics
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.rehearsal import sized
from benchmarks.report import STOCK
from benchmarks.steps import Steps
from benchmarks.workloads import numbered_tokenizer


def _trainer(steps: Steps, folder: Path, count: int, ours: bool) -> Contender:
    """One whole `train()` of `count` steps, with Trainer's defaults: loading, masking, clipping and the schedule."""
    setup, model, tokenizer = (
        steps.setup,
        copy.deepcopy(steps.weights),
        numbered_tokenizer(steps.weights.config.vocab_size),
    )
    rows = [{"input_ids": ids[real].tolist()} for ids, real in zip(steps.ids, steps.mask, strict=True)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=setup.batch,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=1e-5,
        bf16=setup.dtype == torch.bfloat16,
        use_cpu=setup.device.type == "cpu",
        dataloader_pin_memory=setup.device.type == "cuda",
        save_strategy="no",
        disable_tqdm=True,
    )
    collator = (mlmfast.MaskingCollator if ours else transformers.DataCollatorForLanguageModeling)(tokenizer)
    trainer = transformers.Trainer(mlmfast.optimize(model) if ours else model, arguments, collator, rows * count)
    trainer.remove_callback(transformers.PrinterCallback)
    return Contender(trainer.train, tokens=count * steps.tokens)


@pytest.mark.parametrize("full", [True, False], ids=["full", "half_empty"])
def test_trainer(benchmark: Any, setup: Setup, tmp_path: Path, full: bool) -> None:
    steps, count = Steps(setup, full), sized(20, 2) if setup.device.type == "cuda" else 8
    contenders = {
        "mlmfast in Trainer": lambda: _trainer(steps, tmp_path, count, ours=True),
        STOCK: lambda: _trainer(steps, tmp_path, count, ours=False),
        "mlmfast, bare step": steps.drop_in,
        "stock, bare step": steps.stock,
    }
    compare(benchmark, setup, f"Trainer: {steps.title}", contenders, tokens=steps.tokens)
    rounds = zip(*(row["seconds"] for row in benchmark.extra_info["contenders"].values()), strict=True)
    kept = statistics.median(stock / ours / (bare_stock / bare_ours) for ours, stock, bare_ours, bare_stock in rounds)
    benchmark.extra_info["note"] = f"{kept:.0%} of the bare step's speed-up survives."
