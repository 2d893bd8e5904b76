"""What padding costs: a bare encoder that computes it or skips it, and sentence-transformers' trainer."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.hub import skip_without
from benchmarks.rehearsal import sized
from benchmarks.report import STOCK
from benchmarks.steps import Steps
from mlmfast.labels.labelled import read_labelled
from mlmfast.settings import LabelOptions, Task

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
def test_bare_encoder(benchmark: Any, setup: Setup, trains: bool) -> None:
    """On a half-empty batch, under a masked mean."""
    steps = Steps(setup, full=False)

    def encoder(skip_padding: bool | None) -> Contender:
        model = copy.deepcopy(steps.weights.base_model).train(trains)
        if skip_padding is not None:
            mlmfast.optimize(model, skip_padding=skip_padding)

        def vectors() -> torch.Tensor:
            with setup.autocast(), torch.set_grad_enabled(model.training):
                states = model(input_ids=steps.ids, attention_mask=steps.mask).last_hidden_state
            return (states * steps.mask[..., None]).sum(1) / steps.mask.sum(1, keepdim=True)

        def run() -> None:
            model.train(trains).zero_grad()
            result = vectors()
            if trains:
                result.sin().mean().backward()

        def without_dropout() -> list[torch.Tensor]:
            model.eval()
            return [vectors()]

        return Contender(run, without_dropout)

    contenders = {
        "mlmfast, padding computed": partial(encoder, False),
        "mlmfast, skip_padding": partial(encoder, True),
        STOCK: partial(encoder, None),
    }
    title = f"Bare encoder, {'forward and backward' if trains else 'inference'}: {steps.title}"
    compare(benchmark, setup, title, contenders, tokens=steps.tokens)


def test_sentence_transformers_trainer(benchmark: Any, setup: Setup, labelled_file: Path, tmp_path: Path) -> None:
    """Steps of 32 pairs with in-batch negatives. Each text is paired with the next."""
    skip_without(EMBEDDER)
    datasets = pytest.importorskip("datasets")
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    texts = [record.text for record in read_labelled([labelled_file], LabelOptions(), Task.CLASSIFY).records][
        : sized(256, 8)
    ]
    pairs = datasets.Dataset.from_dict({"anchor": texts[::2], "positive": texts[1::2]})
    stock = library.SentenceTransformer(EMBEDDER, device=str(setup.device))

    def trainer(ours: bool) -> Contender:
        model = mlmfast.optimize(copy.deepcopy(stock)) if ours else copy.deepcopy(stock)
        arguments = library.SentenceTransformerTrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=32,
            num_train_epochs=1,
            bf16=setup.dtype == torch.bfloat16,
            use_cpu=setup.device.type == "cpu",
            dataloader_pin_memory=setup.device.type == "cuda",
            save_strategy="no",
            disable_tqdm=True,
        )
        made = library.SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model))
        made.remove_callback(transformers.PrinterCallback)
        return Contender(made.train)

    contenders = {"mlmfast in that trainer": partial(trainer, True), STOCK: partial(trainer, False)}
    title = f"sentence-transformers' trainer: all-MiniLM-L6-v2, {len(pairs)} pairs, {setup.precision}"
    compare(benchmark, setup, title, contenders, tokens=sum(map(len, stock.tokenizer(texts).input_ids)))
