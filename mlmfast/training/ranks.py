"""The processes that torchrun starts. One process alone needs no group, and every call here then costs nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mlmfast.devices import best_device, resolve_device

Result = TypeVar("Result")
_LONGEST_WAIT = timedelta(days=2)  # The others wait while rank 0 trains a tokenizer. One that dies is noticed at once.


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    host_group: Any = None  # gloo's, so that agreeing on something never waits for a card

    def sum_(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def sum_on_host_(self, values: np.ndarray) -> np.ndarray:
        if self.count > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.host_group)
        return values

    def greatest(self, value: int) -> int:
        if self.count == 1:
            return value
        values = torch.tensor(int(value), device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, self.host_group)
        return int(values)

    def gathered_on_first(self, value: Result) -> list[Result]:
        """Every rank's value for rank 0, and none for the others."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.host_group)
        return values

    def on_first(self, action: Callable[[], Result]) -> Result:
        """Rank 0 acts. Every rank gets the result, or the error."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.host_group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


@contextmanager
def joined(device_name: str | torch.device) -> Iterator[Ranks]:
    """Uses the program's own process group if it has one."""
    is_alone = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1
    if device_name == "auto" and not is_alone and best_device() == "mps":
        device_name = "cpu"  # Processes cannot sum tensors on an Apple GPU.
    device = resolve_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if is_alone:
            yield Ranks(device)
            return
        ours = not dist.is_initialized()
        if ours:
            dist.init_process_group(dist.get_default_backend_for_device(device))
        host_group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
        try:
            yield Ranks(device, dist.get_rank(), dist.get_world_size(), host_group)
        finally:
            dist.destroy_process_group(None if ours else host_group)
