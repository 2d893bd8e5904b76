"""The ways to take one training step that the benchmarks compare.

All start from the same weights, draw their masks with mlmfast's sampler, keep dropout on, and use fused AdamW.
"""

import copy
import random
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import mlmfast
from benchmarks.comparison import Contender, Setup
from benchmarks.workloads import spread_lengths
from mlmfast.models.engine.vocabulary import decode
from mlmfast.models.swap import fast_class
from mlmfast.settings import FitSettings
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.optimizer import make_optimizer
from mlmfast.training.ranks import Ranks
from mlmfast.training.step import GraphedStep, TrainingStep

# Each family's base model, as its published config has it.
_ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1}
FAMILIES = {
    "roberta": partial(transformers.RobertaConfig, vocab_size=50265, **_ROBERTA),
    "xlm-roberta": partial(transformers.XLMRobertaConfig, vocab_size=250002, **_ROBERTA),
    "distilbert": transformers.DistilBertConfig,
    "modernbert": transformers.ModernBertConfig,
}
_SIZES = {
    "tiny": {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512},
    "narrow": {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16},
    "base": {},
    "large": {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096},
}
_RAGGED_DRAWS = 1000
Loss = Callable[[Any, Tensor, Tensor | None, Tensor, int], Tensor]


def _models_own_loss(model: Any, input_ids: Tensor, mask: Tensor | None, labels: Tensor, label_count: int) -> Tensor:
    return model(input_ids=input_ids, attention_mask=mask, labels=labels).loss


def _gathered_loss(model: Any, input_ids: Tensor, mask: Tensor | None, labels: Tensor, label_count: int) -> Tensor:
    """What an expert writes by hand. It is told the number of labels, so its shapes are fixed and it never waits."""
    hidden = model.base_model(input_ids=input_ids, attention_mask=mask).last_hidden_state.flatten(0, 1)
    rows = torch.nonzero_static(labels.flatten() != -100, size=label_count)[:, 0]
    head, features = fast_class(type(model))._family.head_parts(model), hidden[rows]
    if head.transform is not None:
        dense, activation, norm = head.transform
        features = norm((F.gelu if activation == "gelu" else activation)(dense(features)))
    return F.cross_entropy(decode(head, features), labels.flatten()[rows])


def config_of(model: str) -> Any:
    if model in _SIZES:
        return transformers.BertConfig(**_SIZES[model])
    return FAMILIES[model]() if model in FAMILIES else transformers.AutoConfig.from_pretrained(model)


class Steps:
    steps_in_a_run = 1

    def __init__(self, setup: Setup, full: bool, with_optimizer: bool = True) -> None:
        self.setup, self.full, self.with_optimizer = setup, full, with_optimizer
        config = config_of(setup.model)
        lengths = [setup.length] * setup.batch if full else spread_lengths(setup.batch, setup.length)
        with setup.device:
            self.weights = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="sdpa").train()
            self.mask = torch.arange(setup.length) < torch.tensor(lengths)[:, None]
            self.ids = torch.randint(5, config.vocab_size, self.mask.shape).masked_fill(~self.mask, config.pad_token_id)
        self.sampler = mlmfast.MaskSampler(config.vocab_size, 2, [config.pad_token_id])
        self.tokens, self.label_count = sum(lengths), int((self.sampler(self.ids, step=0).labels != -100).sum())
        filling, precision = "full" if full else "half-empty", str(setup.dtype).removeprefix("torch.")
        self.title = (
            f"{'BERT-' * (setup.model in _SIZES)}{setup.model}, {setup.batch}×{setup.length}, {filling}, {precision}"
        )

        # What the step needs: the last layer and the head on the labelled rows, attention as six products.
        width, layers, share = config.hidden_size, config.num_hidden_layers, self.label_count / self.tokens
        inner = config.hidden_dim if config.model_type == "distilbert" else config.intermediate_size
        gated = config.model_type == "modernbert"
        products = 6 * width * (2 * width + (3 if gated else 2) * inner) * self.tokens
        kinds = config.layer_types if gated else [""] * layers
        reaches = [2 * config.sliding_window + 1 if "sliding" in kind else setup.length for kind in kinds]
        by_layer = [products + 12 * width * sum(length * min(length, reach) for length in lengths) for reach in reaches]
        head = 6 * width * (width + config.vocab_size) * self.label_count
        self.flop = sum(by_layer) - (1 - share) * by_layer[-1] + layers * 12 * width**2 * self.tokens + head

    def stock(self, compiled: bool = False, gathered: bool = False) -> Contender:
        return self.padded(copy.deepcopy(self.weights), _gathered_loss if gathered else _models_own_loss, compiled)

    def drop_in(self, compiled: bool = False) -> Contender:
        return self.padded(mlmfast.optimize(copy.deepcopy(self.weights)), compiled=compiled)

    def encoder_only(self, packing: bool) -> Contender:
        """mlmfast's encoder under stock's head. With no padding id, no position is dropped."""
        model = copy.deepcopy(self.weights)
        mlmfast.optimize(model.base_model)
        if not packing:
            model.config.pad_token_id = None
        return self.padded(model)

    def padded(self, model: Any, loss: Loss = _models_own_loss, compiled: bool = False) -> Contender:
        optimizer, numbers = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), count()
        timed_loss = torch.compile(loss, dynamic=False) if compiled else loss

        def run() -> None:
            for _ in range(self.steps_in_a_run):
                self._backward(model, timed_loss, next(numbers))
                if self.with_optimizer:
                    optimizer.step()

        return Contender(run, lambda: self._results(model, loss), compiles=compiled)

    def packed(self, graph: bool) -> Contender:
        model, setup = mlmfast.optimize(copy.deepcopy(self.weights)), self.setup
        optimizer = make_optimizer(model, FitSettings(model="", data="", output="", lr=1e-5), setup.device)
        step = TrainingStep(MaskedLoss(model, setup.length, self.sampler), optimizer, Ranks(setup.device), setup.dtype)
        take = GraphedStep(step) if graph else step
        parts = [{"input_ids": self.ids[self.mask][None], "cu_seqlens": F.pad(self.mask.sum(1).cumsum(0), (1, 0))}]
        return Contender(lambda: take(parts), lambda: self._results(model, _models_own_loss), replays=graph)

    def batch(self, step: int) -> tuple[Tensor, Tensor | None]:
        """The ids and their mask. A full batch needs no mask, which lets stock's attention take its fastest kernel."""
        return self.ids, None if self.full else self.mask

    def _backward(self, model: Any, loss: Loss, step: int) -> Tensor:
        model.zero_grad()
        ids, mask = self.batch(step)
        masked = self.sampler(ids, step=step)
        with self.setup.autocast():
            value = loss(model, masked.input_ids, mask, masked.labels, self.label_count)
        value.backward()
        return value

    def _results(self, model: Any, loss: Loss) -> list[Tensor]:
        """Without dropout, the loss and the gradient that has passed through every layer."""
        value = self._backward(model.eval(), loss, 0)
        model.train()
        norm = next(own for own in model.base_model.embeddings.modules() if isinstance(own, torch.nn.LayerNorm))
        return [value.detach(), norm.weight.grad]


class RaggedSteps(Steps):
    """Batches of random lengths, each padded to its longest, with a token count that no earlier step had.

    A run is two steps. The second batch is as far below the mean count as the first is above it, or the reverse, so
    every run has the same number of tokens. At 8×128, the counts come round again after some 400 steps.
    """

    steps_in_a_run = 2

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, full=True)
        shortest, generator = max(1, setup.length // 16), random.Random(0)
        self.tokens = setup.batch * (shortest + setup.length)
        self.title = self.title.replace(", full, ", ", ragged, ")
        by_count: dict[int, list[int]] = {}
        for _ in range(_RAGGED_DRAWS):
            lengths = [generator.randint(shortest, setup.length) for _ in range(setup.batch)]
            mirrored = [shortest + setup.length - length for length in lengths]
            if sum(lengths) != sum(mirrored) and sum(lengths) not in by_count:
                by_count |= {sum(lengths): lengths, sum(mirrored): mirrored}
        self._batches = [self._padded_to_longest(lengths) for lengths in by_count.values()]

    def batch(self, step: int) -> tuple[Tensor, Tensor | None]:
        return self._batches[step % len(self._batches)]

    def _padded_to_longest(self, lengths: list[int]) -> tuple[Tensor, Tensor]:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(self.setup.device)
        return self.ids[:, : max(lengths)].masked_fill(~mask, self.weights.config.pad_token_id), mask
