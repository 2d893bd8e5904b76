"""One optimiser step on packed micro-batches, eagerly or as a CUDA graph."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mlmfast.devices import autocast
from mlmfast.graphs import Graphs
from mlmfast.kernels import native
from mlmfast.kernels.cpu_backend.adamw import ClippedAdamW
from mlmfast.models.engine.plain import is_fast
from mlmfast.ops.backend import backend_name
from mlmfast.text.batches import PackedExamples
from mlmfast.training.objectives import Loss
from mlmfast.training.ranks import Ranks

_log = logging.getLogger("mlmfast")


class TrainingStep:
    """Samples masks, runs forward and backward, and updates the weights, without ever waiting for a card.

    The step's number lives on the device and advances there, so every call has new masks, replayed or not.
    """

    seeds_its_parts = False  # on the host, where there are several

    def __init__(
        self, loss: Loss, optimizer: torch.optim.Optimizer, ranks: Ranks, dtype: torch.dtype, clip: float = 0.0
    ) -> None:
        self.loss, self.optimizer, self.ranks, self.dtype, self.clip = loss, optimizer, ranks, dtype, clip
        self.number = torch.zeros((), dtype=torch.int64, device=ranks.device)
        self.gradient_norm = torch.zeros((), device=ranks.device)  # of the latest step, before the clipping
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=dtype == torch.float16)
        self._module: Any = loss if ranks.count == 1 else DistributedDataParallel(loss)

    def __call__(self, parts: list[PackedExamples]) -> Tensor:
        """Each term's mean over the whole step."""
        self.optimizer.zero_grad(set_to_none=True)
        means = self._backward(parts)
        with self.loss.being_updated():
            self._update()
        self.number += 1
        return means

    def _backward(self, parts: list[PackedExamples]) -> Tensor:
        """All masks are drawn first, since their count divides every part."""
        prepared = [self.loss.prepare(part, self.number) for part in parts]
        counts = self.ranks.sum_(torch.stack([own for _, own in prepared]).sum(0))
        counts = torch.where(counts > 0, counts, 1)  # A sum of class weights may be less than 1.
        shares = []
        for index, (inputs, _) in enumerate(prepared, 1):
            with self._module.no_sync() if self.ranks.count > 1 and index < len(parts) else nullcontext():
                with autocast(self.ranks.device, self.dtype):
                    share = self._module(inputs) / counts
                total = self.loss.total(share.unbind())
                self.scaler.scale(total * self.ranks.count).backward()  # DDP takes the mean over ranks.
            shares.append(share.detach())
        return self.ranks.sum_(torch.stack(shares).sum(0))

    def _update(self) -> None:
        if isinstance(self.optimizer, ClippedAdamW):
            norm = self.scaler.step(self.optimizer, max_norm=self.clip)
            self.gradient_norm.fill_(math.inf if norm is None else norm)  # The scaler skips a step that overflows.
        else:
            self.scaler.unscale_(self.optimizer)
            parameters = [own for own in self.loss.parameters() if own.grad is not None]
            gradients: Any = [own.grad for own in parameters]
            self.gradient_norm.copy_(torch.nn.utils.get_total_norm(gradients, foreach=True))
            if self.clip:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.clip, self.gradient_norm, foreach=True)
            self.scaler.step(self.optimizer)
        self.scaler.update()

    def rehearse(self, part: PackedExamples) -> None:
        """DDP regroups gradients after its first backward pass, which changes the order in which three ranks or more
        add them. With that pass thrown away, the step after a resume adds as every other does.
        """
        with autocast(self.ranks.device, self.dtype):
            sums = self._module(self.loss.prepare(part, self.number)[0])
        sums.sum().backward()


def may_capture(step: TrainingStep, is_wanted: bool, parts: int) -> bool:
    """Of a step on a card. If not, a line says why."""
    device, is_packed = step.ranks.device, all(is_fast(model.module) for model in step.loss.owned_models)
    obstacles = {
        "--no-graph was given": not is_wanted,
        "stock's forward pass gives each step other shapes": not is_packed,
        "there are several ranks": step.ranks.count > 1,
        "a batch in several parts is computed twice, from the same seeds": step.seeds_its_parts and parts > 1,
        "fp16 needs a gradient scaler": step.dtype == torch.float16,
        "sampling and packing run on the host here": not native.asserts_on(device),
        "the torch backend seeds dropout on the host": backend_name(device, step.dtype) == "torch",
    }
    reasons = [reason for reason, holds in obstacles.items() if holds]
    if reasons:
        _log.info("Steps run without a CUDA graph, because %s.", reasons[0])
    return not reasons


class GraphedStep:
    """A TrainingStep whose batches have few shapes, each of which gets a CUDA graph. Every call is exactly one step.

    Its optimiser must be `capturable`, and a learning rate that changes must be a tensor on the card.
    """

    def __init__(self, step: TrainingStep) -> None:
        self._step, self._graphs = step, Graphs(step.number.device)
        self._captured_settings = self._fixed_settings()
        step.optimizer.register_load_state_dict_post_hook(self._forget_graphs)  # Loading replaces the state's tensors.

    def __call__(self, parts: list[PackedExamples]) -> Tensor:
        if not len(self._graphs):
            self._captured_settings = self._fixed_settings()
        if self._fixed_settings() != self._captured_settings:
            raise ValueError(
                "an optimiser setting changed after capture; make it a tensor on the card, as in lr=tensor"
            )
        names = [name for name in parts[0] if name != "longest"]
        bounds = tuple(int(part["longest"]) for part in parts if "longest" in part)

        def work(inputs: Sequence[Tensor]) -> list[Tensor]:
            given = iter(inputs)
            return [self._step([part | {name: next(given) for name in names} for part in parts])]

        return self._graphs.run((tuple(names), bounds), work, [part[name] for part in parts for name in names])[0]

    def _fixed_settings(self) -> list[dict[str, Any]]:
        groups = self._step.optimizer.param_groups
        return [{name: value for name, value in group.items() if isinstance(value, int | float)} for group in groups]

    def _forget_graphs(self, optimizer: torch.optim.Optimizer) -> None:
        self._graphs.clear()
