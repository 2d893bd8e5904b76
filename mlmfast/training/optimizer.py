"""AdamW, alone or beside Muon, whole or sharded over the ranks; and its state by parameter name."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mlmfast.kernels.cpu_backend.adamw import ClippedAdamW
from mlmfast.ops.backend import backend_name
from mlmfast.settings import Optimizer
from mlmfast.training.muon import WithMuon
from mlmfast.training.ranks import Ranks
from mlmfast.training.recipes import Recipe

Groups = list[dict[str, Any]]
_KINDS_OF_STATE = ("step", "exp_avg", "exp_avg_sq", "momentum_buffer")
_FOR_MUON = "is_for_muon"  # a key that marks a group
_HEADS_IN_AN_ENCODER = ("pooler", "contact_head")


def make_optimizer(
    module: nn.Module, recipe: Recipe, weight_decay: float, ranks: Ranks, dtype: torch.dtype, is_sharded: bool = False
) -> torch.optim.Optimizer:
    """Biases and norms do not decay. On a card the rate is a tensor, so that a captured step follows the schedule."""
    for_muon = _hidden_matrices(module) if recipe.optimizer is Optimizer.MUON else set()
    for_adamw = [own for own in module.parameters() if own not in for_muon]
    groups: Groups = [
        {"params": [own for own in for_adamw if own.ndim > 1], "weight_decay": weight_decay},
        {"params": [own for own in for_adamw if own.ndim <= 1], "weight_decay": 0.0},
    ]
    if for_muon:
        matrices = [own for own in module.parameters() if own in for_muon]
        groups.append({"params": matrices, "weight_decay": weight_decay, _FOR_MUON: True})
    rate = torch.tensor(recipe.lr, device=ranks.device) if ranks.device.type == "cuda" else recipe.lr
    make: Any = partial(_for_groups, betas=recipe.betas, device=ranks.device, dtype=dtype)
    if not is_sharded or ranks.count == 1:
        return make(groups, rate)

    from torch.distributed.optim import ZeroRedundancyOptimizer

    for parameter in module.parameters():  # Ranks send each other a parameter as it lies in memory.
        parameter.data = parameter.data.contiguous()
    return ZeroRedundancyOptimizer(groups, make, lr=rate)


def _for_groups(
    groups: Groups, lr: Any, betas: tuple[float, float], device: torch.device, dtype: torch.dtype
) -> torch.optim.Optimizer:
    for_adamw = [group for group in groups if not group.get(_FOR_MUON)]
    for_muon = [group for group in groups if group.get(_FOR_MUON)]
    adamw: torch.optim.Optimizer
    if backend_name(device, torch.float32) == "cpu":
        adamw = ClippedAdamW(for_adamw, lr, betas)
    else:
        adamw = torch.optim.AdamW(for_adamw, lr, betas, fused=True, capturable=device.type == "cuda")
    return WithMuon(adamw, for_muon, lr, dtype) if for_muon else adamw


def _hidden_matrices(module: nn.Module) -> set[Tensor]:
    """Of the encoders' linear layers. Embeddings and heads learn better under AdamW."""
    encoders = [own.base_model for own in module.modules() if isinstance(own, transformers.PreTrainedModel)]
    return {
        layer.weight
        for encoder in encoders
        for name, layer in encoder.named_modules()
        if isinstance(layer, nn.Linear) and not name.startswith(_HEADS_IN_AN_ENCODER)
    }


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _this_ranks(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A sharded optimiser holds one for this rank's share of the parameters."""
    return getattr(optimizer, "optim", optimizer)


def named_state(optimizer: torch.optim.Optimizer, module: nn.Module, ranks: Ranks) -> dict[str, Tensor]:
    """Every rank calls it, and the first gets the whole state."""
    local = _this_ranks(optimizer)
    states = ((name, local.state.get(parameter, {})) for name, parameter in module.named_parameters())
    tensors = {f"{kind}/{name}": tensor for name, state in states for kind, tensor in state.items()}
    if local is optimizer:
        return tensors
    shards = ranks.gathered_on_first({name: tensor.cpu() for name, tensor in tensors.items()})
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def load_named_state(optimizer: torch.optim.Optimizer, module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """From the whole state, however it was sharded when it was saved."""
    local = _this_ranks(optimizer)
    own_parameters = {parameter for group in local.param_groups for parameter in group["params"]}
    for name, parameter in module.named_parameters():
        kinds = [kind for kind in _KINDS_OF_STATE if f"{kind}/{name}" in tensors]
        if kinds and parameter in own_parameters:
            local.state[parameter] = {own: tensors[f"{own}/{name}"].to(parameter.device, copy=True) for own in kinds}
