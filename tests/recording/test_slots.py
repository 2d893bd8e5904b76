"""Counts and slots follow the integers and the tensors that they stand for."""

import pytest
import torch

from mlmfast.ops.programs.source import Signature, allocator_on, python_program
from mlmfast.recording.counts import Given, ceil_div, larger, smaller
from mlmfast.recording.slots import Slot, dense_strides
from mlmfast.recording.trace import Buffer, Trace, Unrecordable

pytestmark = pytest.mark.host
CPU = torch.device("cpu")
WORK = {
    "a transpose": lambda x: x.T,
    "heads": lambda x: x.view(x.shape[0], 3, 4).split_with_sizes([1, 2], 1)[1].flatten(1),
    "a narrow copy": lambda x: x.narrow(1, 5, 3).contiguous(),
    "sums by row": lambda x: x.view(x.shape[0], 3, 4).sum(0).unbind()[2],
    "a cast and a sum": lambda x: x.to(torch.bfloat16) + x,
    "a product": lambda x: torch.mm(x.T, x),
    "side by side": lambda x: torch.cat(x.split_with_sizes([4, 8], 1)[::-1], dim=1),
    "a derived size": lambda x: x.new_zeros((larger(smaller(ceil_div(x.shape[0], 3), 4), 2) * 2 - 1, 2)),
}


def slot_of_rows(trace):
    shape = (Given(0), 12)
    return Slot.of(trace, Buffer(shape, dense_strides(shape), torch.float32))


@pytest.mark.parametrize("name", WORK)
def test_a_replay_gives_what_torch_does_at_every_size(name):
    trace = Trace(CPU, is_native=False)
    given = slot_of_rows(trace)
    signature = Signature(1, [given.buffer], [WORK[name](given)])
    program = python_program(signature, trace.stretch.calls, CPU, allocator_on(CPU))
    for rows in (1, 7, 40):
        values = torch.randn(rows + 1, 12)[1:]  # It does not start its storage.
        assert torch.equal(program((rows,), values)[0], WORK[name](values))


@pytest.mark.parametrize("choice", [bool, int, lambda count: count > 3, lambda count: min(count, 3)])
def test_no_choice_can_depend_on_a_count(choice):
    with pytest.raises(TypeError):
        choice(Given(0) + 1)


def test_an_op_that_slots_lack_cannot_be_recorded():
    with pytest.raises(Unrecordable, match="sin"):
        torch.sin(slot_of_rows(Trace(CPU, is_native=False)))
