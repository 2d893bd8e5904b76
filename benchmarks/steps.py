"""The ways to take one training step that the benchmarks compare.

All start from the same weights, draw their masks with mlmfast's sampler, keep dropout on, and use fused AdamW.
"""

import copy
import random
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import mlmfast
from benchmarks.comparison import Contender, Setup
from benchmarks.configs import BERT_SIZES, config_of
from benchmarks.workloads import spread_lengths
from mlmfast.models.engine.vocabulary import decode
from mlmfast.models.families import family_of_class
from mlmfast.models.owned.packed import owned
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.optimizer import make_optimizer
from mlmfast.training.ranks import Ranks
from mlmfast.training.recipes import Recipe
from mlmfast.training.step import GraphedStep, TrainingStep

_RAGGED_DRAWS = 1000
Loss = Callable[[Any, Tensor, Tensor | None, Tensor, int], Tensor]


def _models_own_loss(model: Any, input_ids: Tensor, mask: Tensor | None, labels: Tensor, label_count: int) -> Tensor:
    return model(input_ids=input_ids, attention_mask=mask, labels=labels).loss


def _gathered_loss(model: Any, input_ids: Tensor, mask: Tensor | None, labels: Tensor, label_count: int) -> Tensor:
    """What an expert writes by hand. It is told the number of labels, so its shapes are fixed and it never waits."""
    hidden = model.base_model(input_ids=input_ids, attention_mask=mask).last_hidden_state.flatten(0, 1)
    rows = torch.nonzero_static(labels.flatten() != -100, size=label_count)[:, 0]
    head, features = family_of_class(type(model)).head_parts(model), hidden[rows]
    if head.transform is not None:
        dense, activation, norm = head.transform
        features = norm((F.gelu if activation == "gelu" else activation)(dense(features)))
    return F.cross_entropy(decode(head, features), labels.flatten()[rows])


def _needed_flop(model: Any, lengths: list[int], label_count: int) -> float:
    """What a step needs: most of the last layer and the head on the labelled rows, and attention as six products."""
    family, tokens = family_of_class(type(model)), sum(lengths)
    layers = [family.blocks(layer) for layer in family.layers(model.base_model)]
    total = 0.0
    for layer in layers:
        attention, feed_forward = layer.attention, layer.feed_forward
        context_width, reach = attention.out.in_features, 2 * (attention.window or max(lengths)) + 1
        keys_and_values = _weights(attention.qkv) * 2 // (attention.sharing + 2)
        others = _weights([*attention.qkv, attention.out, *feed_forward.up, feed_forward.down]) - keys_and_values
        by_query = 6 * others * tokens + 12 * context_width * sum(length * min(length, reach) for length in lengths)
        total += 6 * keys_and_values * tokens + by_query * (label_count / tokens if layer is layers[-1] else 1)
    head = family.head_parts(model)
    return total + 6 * _weights([head.decoder, *([head.transform.dense] if head.transform else [])]) * label_count


def _weights(linears: Sequence[Any]) -> int:
    return sum(linear.weight.numel() for linear in linears)


class Steps:
    steps_in_a_run = 1

    def __init__(self, setup: Setup, full: bool, with_optimizer: bool = True) -> None:
        self.setup, self.full, self.with_optimizer = setup, full, with_optimizer
        config = config_of(setup.model)
        lengths = [setup.length] * setup.batch if full else spread_lengths(setup.batch, setup.length)
        with setup.device:
            self.weights = transformers.AutoModelForMaskedLM.from_config(config).train()  # with SDPA if it can
            self.mask = torch.arange(setup.length) < torch.tensor(lengths)[:, None]
            self.ids = torch.randint(5, config.vocab_size, self.mask.shape).masked_fill(~self.mask, config.pad_token_id)
        mask_id = getattr(config, "mask_token_id", None) or 2
        self.sampler = mlmfast.MaskSampler(config.vocab_size, mask_id, [config.pad_token_id])
        self.tokens, self.label_count = sum(lengths), int((self.sampler(self.ids, step=0).labels != -100).sum())
        filling, precision = "full" if full else "half-empty", str(setup.dtype).removeprefix("torch.")
        name = f"BERT-{setup.model}" if setup.model in BERT_SIZES else setup.model
        self.title = f"{name}, {setup.batch}×{setup.length}, {filling}, {precision}"
        self.flop = _needed_flop(self.weights, lengths, self.label_count)

    def stock(self, compiled: bool = False, gathered: bool = False) -> Contender:
        return self.padded(copy.deepcopy(self.weights), _gathered_loss if gathered else _models_own_loss, compiled)

    def flash_deberta(self) -> Contender:
        with self.setup.device:
            model = import_module("flashdeberta").FlashDebertaV2ForMaskedLM(self.weights.config)
        model.load_state_dict(self.weights.state_dict())
        return self.padded(model.train())

    def drop_in(self, compiled: bool = False) -> Contender:
        return self.padded(mlmfast.optimize(copy.deepcopy(self.weights)), compiled=compiled)

    def encoder_only(self, packing: bool) -> Contender:
        """mlmfast's encoder under stock's head."""
        model = copy.deepcopy(self.weights)
        mlmfast.optimize(model.base_model, skip_padding=packing)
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
        optimizer = make_optimizer(model, Recipe(lr=1e-5), 0.01, Ranks(setup.device), setup.dtype)
        step = TrainingStep(
            MaskedLoss(owned(model), setup.length, self.sampler), optimizer, Ranks(setup.device), setup.dtype
        )
        take = GraphedStep(step) if graph else step
        parts = [{"input_ids": self.ids[self.mask][None], "cu_seqlens": F.pad(self.mask.sum(1).cumsum(0), (1, 0))}]
        return Contender(lambda: take(parts), lambda: self._results(model, _models_own_loss), replays=graph)

    def _name_of(self, wanted: torch.nn.Module) -> str:
        return next(name for name, module in self.weights.named_modules() if module is wanted)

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
        """Without dropout, the loss and a gradient of the first layer.

        It is a linear layer's: on a CPU, stock's bf16 LayerNorm errs by some 5% in its own over a thousand rows.
        """
        value = self._backward(model.eval(), loss, 0)
        model.train()
        family = family_of_class(type(self.weights))
        down = family.blocks(family.layers(self.weights.base_model)[0]).feed_forward.down
        return [value.detach(), model.get_submodule(self._name_of(down)).weight.grad]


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
