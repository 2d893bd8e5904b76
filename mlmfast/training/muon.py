"""Muon: momentum whose update of each matrix is made nearly orthogonal. It equals `torch.optim.Muon` under
`adjust_lr_fn="match_rms_adamw"`, which lets one rate serve it and AdamW.

torch's goes matrix by matrix, and always multiplies in bf16. Here matrices of one shape share each product, the
precision is the run's, and nothing is read from the device, so a CUDA graph can hold the update.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # Keller Jordan's, as in torch
_LEAST_NORM = 1e-7
_SIZE_OF_ADAMWS_UPDATE = 0.2  # its usual root mean square
# In one batch. A card needs large ones to be busy, and a CPU's should stay in its cache.
_MOST_NUMBERS_ON_A_CARD, _MOST_NUMBERS_ON_A_CPU = 2**26, 2**20


class WithMuon(torch.optim.Optimizer):
    """Muon for some groups of matrices, and `adamw` for its own. The two have one list of groups and one state."""

    def __init__(
        self, adamw: torch.optim.Optimizer, groups: list[dict[str, Any]], lr: float | Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__([*adamw.param_groups, *groups], {"lr": lr})
        self.state, self._adamw, self._muon_groups, self._dtype = adamw.state, adamw, groups, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self._adamw.step()
        for group in self._muon_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            _update(weights, list(map(self._momentum_of, weights)), group["lr"], group["weight_decay"], self._dtype)

    def _momentum_of(self, weight: Tensor) -> Tensor:
        if not self.state[weight]:
            self.state[weight] = {"momentum_buffer": weight.new_zeros(weight.shape)}
        return self.state[weight]["momentum_buffer"]


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, rows, columns], with each singular value moved near to 1 by the Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=_LEAST_NORM)
    values = (matrices / norms).to(dtype)
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = values.mT @ values if is_tall else values @ values.mT  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        left, right = (values, factor) if is_tall else (factor, values)
        values = torch.baddbmm(values, left, right, beta=linear)
    return values


def _update(
    weights: Sequence[Tensor], momenta: Sequence[Tensor], rate: float | Tensor, weight_decay: float, dtype: torch.dtype
) -> None:
    """One step, with Nesterov's momentum, of matrices that all have gradients."""
    for members in _batches_of_one_shape(weights):
        own_weights, own_momenta = [weights[at] for at in members], [momenta[at] for at in members]
        gradients = [weight.grad for weight in own_weights if weight.grad is not None]
        torch._foreach_lerp_(own_momenta, gradients, 1 - _MOMENTUM)
        directions = orthogonalised(torch.stack(torch._foreach_lerp(gradients, own_momenta, _MOMENTUM)), dtype)
        size = _SIZE_OF_ADAMWS_UPDATE * max(directions.shape[1:]) ** 0.5
        changes = directions.to(own_weights[0].dtype).mul_(rate * size)
        torch._foreach_mul_(own_weights, 1 - rate * weight_decay)
        torch._foreach_sub_(own_weights, list(changes.unbind()))


def _batches_of_one_shape(weights: Sequence[Tensor]) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for index, weight in enumerate(weights):
        by_shape[weight.shape].append(index)
    for shape, members in by_shape.items():
        most = _MOST_NUMBERS_ON_A_CPU if weights[0].is_cpu else _MOST_NUMBERS_ON_A_CARD
        count = max(1, most // shape.numel())
        yield from (members[start : start + count] for start in range(0, len(members), count))
