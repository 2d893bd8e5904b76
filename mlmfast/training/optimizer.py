"""AdamW, its schedule, and its state by parameter name."""

import math

import torch
from torch import Tensor, nn

from mlmfast.kernels.cpu_backend.adamw import ClippedAdamW
from mlmfast.ops.backend import backend_name
from mlmfast.settings import FitSettings, Schedule


def make_optimizer(module: nn.Module, settings: FitSettings, device: torch.device) -> torch.optim.Optimizer:
    """Biases and norms do not decay. On a card the rate is a tensor, so that a captured step follows the schedule."""
    groups = [
        {"params": [own for own in module.parameters() if (own.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, settings.weight_decay), (False, 0.0))
    ]
    if backend_name(device, torch.float32) == "cpu":
        return ClippedAdamW(groups, settings.lr)
    on_card = device.type == "cuda"
    rate = torch.tensor(settings.lr, device=device) if on_card else settings.lr
    return torch.optim.AdamW(groups, rate, fused=True, capturable=on_card)


def learning_rate(settings: FitSettings, step: int, steps: int) -> float:
    """For step 1 to `steps`. No step has a rate of 0."""
    warmup = math.ceil(settings.warmup * steps if settings.warmup < 1 else settings.warmup)
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factors = {Schedule.LINEAR: 1 - done, Schedule.COSINE: (1 + math.cos(math.pi * done)) / 2, Schedule.CONSTANT: 1}
    return settings.lr * factors[settings.schedule]


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def named_state(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, Tensor]:
    states = ((name, optimizer.state.get(parameter, {})) for name, parameter in module.named_parameters())
    return {f"{kind}/{name}": tensor for name, state in states for kind, tensor in state.items()}


def load_named_state(optimizer: torch.optim.Optimizer, module: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if f"step/{name}" in tensors:
            kinds = ("step", "exp_avg", "exp_avg_sq")
            optimizer.state[parameter] = {
                own: tensors[f"{own}/{name}"].to(parameter.device, copy=True) for own in kinds
            }
