"""Adapts a small BERT to the text of Python's own help topics, which every installation has."""

import copy
import random
import statistics
import time
from collections.abc import Iterator
from itertools import islice
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from mlmfast.checks import check_integer
from mlmfast.devices import autocast
from mlmfast.models.loading.auto import optimize
from mlmfast.models.loading.hub_kernels import WITHOUT_HUB_KERNELS
from mlmfast.sampling.sampler import MaskSampler

MODEL = "google/bert_uncased_L-2_H-128_A-2"
PROMPTS = ("The code raises an [MASK].", "The function returns a [MASK].", "A class can define a [MASK].")
_LEARNING_RATE_PER_PARAGRAPH = 2e-5  # A small batch takes small steps, so that a short run improves too.
_TIMED_STEPS = 7


class Speeds(NamedTuple):
    """Medians, of tokens per second and of each turn's ratio."""

    ours: float
    stock: float
    ratio: float


def paragraphs() -> list[str]:
    """Topics quote each other, so repeats are removed: otherwise held-out text would also be trained on."""
    texts = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    distinct = sorted({text.lower() for text in texts if len(text.split()) >= 8})
    random.Random(0).shuffle(distinct)
    return distinct


def pretrained() -> tuple[Any, Any]:
    """The stock model and its tokenizer. Raises OSError if they cannot be downloaded."""
    stock = transformers.AutoModelForMaskedLM.from_pretrained(MODEL, **WITHOUT_HUB_KERNELS)
    return stock, transformers.AutoTokenizer.from_pretrained(MODEL)


def untrained() -> tuple[Any, Any]:
    tokenizer = transformers.BertTokenizer().train_new_from_iterator(paragraphs(), 2000, show_progress=False)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    torch.manual_seed(0)
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)), tokenizer


class Demo:
    def __init__(
        self,
        stock: Any,
        tokenizer: Any,
        *,
        device: torch.device,
        dtype: torch.dtype,
        steps: int,
        batch_size: int,
        max_length: int,
    ) -> None:
        check_integer("--max-length", max_length, least=3, most=stock.config.max_position_embeddings)
        self.stock = stock.to(device)
        self.model = optimize(copy.deepcopy(self.stock))
        self.tokenizer, self.sampler = tokenizer, MaskSampler.from_tokenizer(tokenizer)
        self.device, self.dtype = device, dtype
        self.steps, self.batch_size, self.max_length = steps, batch_size, max_length
        texts = paragraphs()
        held_out = min(len(texts) // 10, steps * batch_size)  # A short run gets a short evaluation.
        self.held_out, self.texts = texts[:held_out], texts[held_out:]

    def train(self) -> Iterator[float]:
        """Yields each step's loss."""
        return (loss for loss, _ in self._steps(self.model))

    def speeds(self) -> Speeds:
        """Fresh copies of both models take turns on the same batches, so the machine's ups and downs meet both."""
        turns = zip(
            self._steps(optimize(copy.deepcopy(self.stock))), self._steps(copy.deepcopy(self.stock)), strict=True
        )
        rates = [(ours, stock) for (_, ours), (_, stock) in islice(turns, 1 + _TIMED_STEPS)]
        warm = rates[1:] or rates  # The first step compiles and allocates.
        return Speeds(
            ours=statistics.median(ours for ours, _ in warm),
            stock=statistics.median(stock for _, stock in warm),
            ratio=statistics.median(ours / stock for ours, stock in warm),
        )

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """With the same masks at every call."""
        batch = self._masked(self.held_out, step=0)
        with autocast(self.device, self.dtype):
            return self.model.eval()(**batch, return_logits=False).loss.item()

    @torch.no_grad()
    def fill(self) -> list[str]:
        batch = self.tokenizer(list(PROMPTS), padding=True, return_tensors="pt").to(self.device)
        logits = self.model.eval()(**batch).logits[batch.input_ids == self.tokenizer.mask_token_id]
        return self.tokenizer.convert_ids_to_tokens(logits.argmax(-1).tolist())

    def _steps(self, model: Any) -> Iterator[tuple[float, float]]:
        """An ordinary training loop, the same for both models. Yields the loss and the real tokens per second."""
        torch.manual_seed(0)
        learning_rate = _LEARNING_RATE_PER_PARAGRAPH * min(self.batch_size, 32)
        optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, max(self.steps // 10, 3), self.steps)
        scaler = torch.amp.GradScaler(self.device.type, init_scale=1024, enabled=self.dtype == torch.float16)
        for step in range(self.steps):
            first = step * self.batch_size
            batch = self._masked([self.texts[(first + row) % len(self.texts)] for row in range(self.batch_size)], step)
            tokens = int(batch["attention_mask"].sum())
            start = time.perf_counter()
            with autocast(self.device, self.dtype):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            value = loss.item()  # Waits for a card.
            yield value, tokens / (time.perf_counter() - start)

    def _masked(self, texts: list[str], step: int) -> dict[str, Tensor]:
        batch = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt")
        batch = batch.to(self.device)
        masked = self.sampler(batch.input_ids, batch.attention_mask, step=step)
        return {"input_ids": masked.input_ids, "attention_mask": batch.attention_mask, "labels": masked.labels}
