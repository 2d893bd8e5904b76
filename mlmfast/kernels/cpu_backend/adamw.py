"""The optimiser of csrc/cpu/adamw.h."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.memory import empty

_EPS = 1e-8  # torch's default


class ClippedAdamW(torch.optim.Optimizer):
    """`clip_grad_norm_` and then `torch.optim.AdamW`, with the same state, for fp32 parameters on the CPU."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})
        self._betas = betas
        for group in self.param_groups:
            for parameter in group["params"]:  # Some converted checkpoints hold transposed views.
                parameter.data = parameter.data.contiguous()

    def step(self, max_norm: float = 0.0) -> float:  # type: ignore[override]
        """Returns the gradients' norm. A `max_norm` of 0 clips nothing. The gradients themselves stay as they are."""
        parameters, steps = [], []
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter] = self.state[parameter] or _new_state(parameter)
                parameter.grad = parameter.grad.contiguous()
                tensors = (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])
                addresses = [_address(tensor, parameter.shape) for tensor in tensors]
                settings = (group["lr"], group["weight_decay"], state["step"].item() + 1)
                parameters.append((*addresses, parameter.numel(), *settings))
                steps.append(state["step"])
        if not parameters:
            return 0.0
        norm = calls.adamw({"parameters": parameters, "betas": self._betas, "eps": _EPS, "max_norm": max_norm})
        torch._foreach_add_(steps, 1)
        return norm


def _new_state(parameter: Tensor) -> dict[str, Tensor]:
    moments = {name: empty(parameter, parameter.shape).zero_() for name in ("exp_avg", "exp_avg_sq")}
    return {"step": parameter.new_zeros(())} | moments


def _address(tensor: Tensor, shape: torch.Size) -> int:
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.shape == shape):
        found = f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"AdamW needs contiguous float32 of shape {list(shape)} on the CPU, but was given {found}")
    return tensor.data_ptr()
