"""One optimiser step on packed micro-batches, eagerly or as one CUDA graph."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mlmfast.checks import check_tensor
from mlmfast.devices import autocast
from mlmfast.kernels.cpu_backend.adamw import ClippedAdamW
from mlmfast.text.batches import PackedExamples
from mlmfast.training.objectives import Loss
from mlmfast.training.ranks import Ranks


class TrainingStep:
    """Samples masks, runs forward and backward, and updates the weights, without ever waiting for a card.

    The step's number lives on the device and advances there, so every call has new masks, replayed or not.
    """

    def __init__(
        self, loss: Loss, optimizer: torch.optim.Optimizer, ranks: Ranks, dtype: torch.dtype, clip: float = 0.0
    ) -> None:
        self.loss, self.optimizer, self.ranks, self.dtype, self.clip = loss, optimizer, ranks, dtype, clip
        self.number = torch.zeros((), dtype=torch.int64, device=ranks.device)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=dtype == torch.float16)
        self._module: Any = loss if ranks.count == 1 else DistributedDataParallel(loss)

    def __call__(self, parts: list[PackedExamples]) -> Tensor:
        """Each term's mean over the whole step. All masks are drawn first, since their count divides every part."""
        self.optimizer.zero_grad(set_to_none=True)
        prepared = [self.loss.prepare(part, self.number) for part in parts]
        counts = self.ranks.sum_(torch.stack([own for _, own in prepared]).sum(0))
        counts = torch.where(counts > 0, counts, 1)  # A sum of class weights may be less than 1.
        shares = []
        for index, (inputs, _) in enumerate(prepared, 1):
            with self._module.no_sync() if self.ranks.count > 1 and index < len(parts) else nullcontext():
                with autocast(self.ranks.device, self.dtype):
                    share = self._module(inputs) / counts
                self.scaler.scale(share.sum() * self.ranks.count).backward()  # DDP takes the mean over ranks.
            shares.append(share.detach())
        self._update()
        self.number += 1
        return self.ranks.sum_(torch.stack(shares).sum(0))

    def _update(self) -> None:
        if isinstance(self.optimizer, ClippedAdamW):
            self.scaler.step(self.optimizer, max_norm=self.clip)
        else:
            if self.clip:
                self.scaler.unscale_(self.optimizer)
                torch.nn.utils.clip_grad_norm_(self.loss.parameters(), self.clip, foreach=True)
            self.scaler.step(self.optimizer)
        self.scaler.update()

    def rehearse(self, part: PackedExamples) -> None:
        """DDP regroups gradients after its first backward pass, which changes the order in which three ranks or more
        add them. With that pass thrown away, the step after a resume adds as every other does.
        """
        with autocast(self.ranks.device, self.dtype):
            sums = self._module(self.loss.prepare(part, self.number)[0])
        sums.sum().backward()


class GraphedStep:
    """A TrainingStep whose batches all have one shape. Its optimiser must be `capturable`, and a learning rate
    that changes must be a tensor on the card.

    Every call is exactly one step. The first runs eagerly, which compiles the kernels and makes the optimiser's
    state. The second is captured, and it and all later ones are replayed.
    """

    def __init__(self, step: TrainingStep) -> None:
        self._step = step
        self._stream = torch.cuda.Stream(step.number.device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[PackedExamples] | None = None
        step.optimizer.register_load_state_dict_post_hook(self._forget_graph)  # Loading replaces the state's tensors.

    def __call__(self, parts: list[PackedExamples]) -> Tensor:
        if self._inputs is None:
            self._inputs = [{name: tensor.clone() for name, tensor in part.items()} for part in parts]
            return self._warm_up(self._inputs)
        for part, inputs in zip(parts, self._inputs, strict=True):
            for name, fixed in inputs.items():
                check_tensor(name, part[name], [fixed.dtype], fixed.shape, fixed.device)
                fixed.copy_(part[name])
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            self._step.optimizer.zero_grad(set_to_none=True)  # Gradients must come from the graph's own memory.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._step(self._inputs)
            self._graph, self._captured_settings = graph, self._fixed_settings()
        if self._fixed_settings() != self._captured_settings:
            raise ValueError(
                "an optimiser setting changed after capture; make it a tensor on the card, as in lr=tensor"
            )
        self._graph.replay()
        return self._loss.clone()

    def _fixed_settings(self) -> list[dict[str, Any]]:
        groups = self._step.optimizer.param_groups
        return [{name: value for name, value in group.items() if isinstance(value, int | float)} for group in groups]

    def _forget_graph(self, optimizer: torch.optim.Optimizer) -> None:
        self._graph = None

    def _warm_up(self, parts: list[PackedExamples]) -> Tensor:
        """On the stream that will capture: cuBLAS keeps a workspace for each stream."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            loss = self._step(parts)
        current.wait_stream(self._stream)
        return loss
