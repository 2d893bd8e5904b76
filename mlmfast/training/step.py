"""One optimiser step of masked-language-model training on packed tokens, eagerly or as one CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.checks import check_tensor
from mlmfast.sampling.sampler import MaskSampler


class TrainingStep:
    """Samples masks, runs forward and backward, and updates the weights, without ever waiting for a card.

    The step's number lives on the device and advances there, so every call has new masks, replayed or not.
    """

    def __init__(
        self,
        model: Any,
        sampler: MaskSampler,
        optimizer: torch.optim.Optimizer,
        max_length: int,
        autocast_dtype: torch.dtype | None = None,
    ) -> None:
        if autocast_dtype == torch.float16:
            raise ValueError("autocast_dtype is float16, which needs a gradient scaler; use bfloat16")
        self.model, self.sampler, self.optimizer = model, sampler, optimizer
        self.max_length, self.autocast_dtype = max_length, autocast_dtype
        self.number = torch.zeros((), dtype=torch.int64, device=model.device)

    def __call__(self, input_ids: Tensor, cu_seqlens: Tensor) -> Tensor:
        """The loss of [1, tokens] ids. Tokens after the last boundary, and empty sequences, are free to pad."""
        self.optimizer.zero_grad(set_to_none=True)
        masked = self.sampler(input_ids, cu_seqlens=cu_seqlens, step=self.number)
        enabled = self.autocast_dtype is not None
        with torch.autocast(input_ids.device.type, self.autocast_dtype, enabled, cache_enabled=False):
            loss = self.model(
                input_ids=masked.input_ids,
                labels=masked.labels,
                max_labels=masked.max_labels,
                cu_seq_lens_q=cu_seqlens,
                max_length_q=self.max_length,
            ).loss
        loss.backward()
        self.optimizer.step()
        self.number += 1
        return loss.detach()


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
        self._inputs: tuple[Tensor, Tensor] | None = None
        step.optimizer.register_load_state_dict_post_hook(self._forget_graph)  # Loading replaces the state's tensors.

    def __call__(self, input_ids: Tensor, cu_seqlens: Tensor) -> Tensor:
        if self._inputs is None:
            self._inputs = input_ids.clone(), cu_seqlens.clone()
            return self._warm_up(*self._inputs)
        for name, given, fixed in zip(("input_ids", "cu_seqlens"), (input_ids, cu_seqlens), self._inputs, strict=True):
            check_tensor(name, given, [fixed.dtype], fixed.shape, fixed.device)
            fixed.copy_(given)
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            self._step.optimizer.zero_grad(set_to_none=True)  # Gradients must come from the graph's own memory.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._step(*self._inputs)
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

    def _warm_up(self, input_ids: Tensor, cu_seqlens: Tensor) -> Tensor:
        """On the stream that will capture: cuBLAS keeps a workspace for each stream."""
        current = torch.cuda.current_stream(input_ids.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            loss = self._step(input_ids, cu_seqlens)
        current.wait_stream(self._stream)
        return loss
