"""Real sentences: embedding beside sentence-transformers and ONNX Runtime, and fine-tuning beside Trainer.

Every time includes tokenising. Fine-tuning also includes loading the model and saving it.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import transformers

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from mlmfast.data.labelled import labelled_records
from mlmfast.errors import first_line
from mlmfast.settings import TableOptions, Task
from mlmfast.tasks.demo import MODEL

EMBEDDER, ONNX_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"


def _skip_without(name: str) -> None:
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"could not download {name}: {first_line(error)}")


def _onnx(setup: Setup, texts: list[str], batch: int) -> Any:
    """With every graph optimisation, and batches sorted by their number of tokens."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    if setup.device.type != "cpu" or setup.dtype != torch.float32:
        raise RuntimeError("it is compared on the CPU in float32")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_EMBEDDER, "onnx/model.onnx"), options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)

    def run() -> np.ndarray:
        rows, vectors = tokenizer(texts, truncation=True, max_length=256).input_ids, np.empty((len(texts), 384), "f")
        order = np.argsort([-len(own) for own in rows])
        for chosen in np.split(order, range(batch, len(texts), batch)):
            ids = np.array([rows[at] + [0] * (len(rows[chosen[0]]) - len(rows[at])) for at in chosen])
            mask = (ids != 0).astype(np.int64)
            (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            sums = (mask[:, None].astype("f") @ states)[:, 0]
            vectors[chosen] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    return run


def test_embed(benchmark: Any, inference_setup: Setup, labelled_file: Path) -> None:
    from sentence_transformers import SentenceTransformer

    _skip_without(EMBEDDER)
    setup, on_card = inference_setup, inference_setup.device.type == "cuda"
    records = labelled_records([labelled_file], TableOptions(), Task.CLASSIFY)
    texts = [text for own in records for text in (own.text, own.pair) if text][: 20_000 if on_card else 1500]

    def contender(run: Any) -> Contender:
        return Contender(run, lambda: [torch.from_numpy(run())])

    def ours() -> Contender:
        encoder = mlmfast.Encoder.from_pretrained(EMBEDDER, device=setup.device, dtype=setup.dtype)
        return contender(partial(encoder.embed, texts))

    def peer(size: int) -> Contender:
        model = SentenceTransformer(EMBEDDER, device=str(setup.device)).to(setup.dtype)
        return contender(partial(model.encode, texts, batch_size=size))

    contenders = {"mlmfast": ours}
    for size in (128, 1024) if on_card else (32, 128):
        contenders[f"sentence-transformers, {size} a batch"] = partial(peer, size)
    for size in (8, 32):
        contenders[f"ONNX Runtime, {size} a batch"] = lambda size=size: contender(_onnx(setup, texts, size))
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    tokens = sum(map(len, tokenizer(texts, truncation=True, max_length=256).input_ids))
    title = f"Embedding: all-MiniLM-L6-v2, {len(texts):,} sentences of {labelled_file.name}, {setup.precision}"
    compare(benchmark, setup, title, contenders, tokens=tokens)


def test_finetune(benchmark: Any, setup: Setup, labelled_file: Path, tmp_path: Path) -> None:
    """One epoch at 64 texts a step. Neither evaluates, but for the single text that mlmfast is given.

    Both load the model and its tokenizer from a folder, so that the hub's answers are in nobody's time.
    """
    _skip_without(MODEL)
    checkpoint = tmp_path / "checkpoint"
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(MODEL).save_pretrained(checkpoint)
    records = labelled_records([labelled_file], TableOptions(), Task.CLASSIFY)[:12_800]
    labels = sorted({own.label for own in records})
    rows = [f"{json.dumps({'text': own.text, 'label': own.label})}\n" for own in records]
    (data := tmp_path / "data.jsonl").write_text("".join(rows))
    (held_out := tmp_path / "held.jsonl").write_text(rows[0])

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
