"""Training an embedder, beside sentence-transformers' trainer. Every time includes loading, tokenising and saving."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CoSENTLoss

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.hub import skip_without
from benchmarks.rehearsal import sized
from mlmfast.cli.demo_run import MODEL, paragraphs
from mlmfast.labels.matches import read_matches
from mlmfast.settings import LabelOptions


def scored_pairs(path: Path | None) -> list[dict[str, Any]]:
    """Without a file, neighbouring sentences of Python's help, with scores that mean nothing."""
    if path is not None:
        triples = [(*match.texts, match.score) for match in read_matches([path], LabelOptions())]
    else:
        texts = [sentence for text in paragraphs() for sentence in text.split(". ") if 20 < len(sentence) < 200]
        triples = [(texts[at], texts[at + 1], float(at % 5)) for at in range(len(texts) - 1)]
    return [dict(zip(("sentence1", "sentence2", "score"), own, strict=True)) for own in triples]


def test_embedder(benchmark: Any, setup: Setup, request: Any, tmp_path: Path) -> None:
    """One epoch at 32 pairs a step. Neither evaluates, but for the two pairs that mlmfast is given."""
    skip_without(MODEL)
    checkpoint, rows = tmp_path / "checkpoint", scored_pairs(request.config.getoption("scored"))[: sized(12_800, 8)]
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(MODEL).save_pretrained(checkpoint)
    (data := tmp_path / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    held_out = [
        {"sentence1": "Held out.", "sentence2": text, "score": at} for at, text in enumerate(["No.", "Kept back."])
    ]

    def ours() -> None:
        with tempfile.TemporaryDirectory(dir=tmp_path) as output:
            options = {"epochs": 1, "lr": 3e-4, "eval_data": held_out, "eval_every": 10**6}
            place = {"device": str(setup.device), "precision": setup.precision}
            mlmfast.finetune(checkpoint, data, output, task="embed", **options, **place)

    def theirs() -> None:
        model = SentenceTransformer(str(checkpoint), device=str(setup.device))
        arguments = SentenceTransformerTrainingArguments(
            str(tmp_path / "theirs"),
            per_device_train_batch_size=32,
            num_train_epochs=1,
            learning_rate=3e-4,
            weight_decay=0.01,
            bf16=setup.dtype == torch.bfloat16,
            use_cpu=setup.device.type == "cpu",
            dataloader_pin_memory=setup.device.type == "cuda",
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = SentenceTransformerTrainer(model, arguments, Dataset.from_list(rows), loss=CoSENTLoss(model))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        trainer.save_model()

    contenders = {"mlmfast finetune": lambda: Contender(ours), "sentence-transformers": lambda: Contender(theirs)}
    texts = [row[name] for row in rows for name in ("sentence1", "sentence2")]
    tokens = sum(map(len, transformers.AutoTokenizer.from_pretrained(checkpoint)(texts).input_ids))
    compare(
        benchmark,
        setup,
        f"An embedder: BERT-tiny, {len(rows):,} scored pairs, {setup.precision}",
        contenders,
        tokens=tokens,
    )
