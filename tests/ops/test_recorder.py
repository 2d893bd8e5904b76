"""The recorder on functions that no layer has: what it changes in place must be nobody else's."""

import pytest
import torch

from mlmfast.kernels import cpu_backend
from mlmfast.kernels.interface import Norm, Rotation
from mlmfast.ops.passes.layer_norm import Branch, normalize_sum
from mlmfast.ops.passes.linear import multiply
from mlmfast.ops.passes.packed_attention import HeadShape
from mlmfast.ops.passes.rotary import rotate
from mlmfast.ops.passes.runner import Eager, Rows
from mlmfast.ops.programs.replays import Operands, Replays, Setting

pytestmark = pytest.mark.host
WIDTH = 300  # more than one strip of our product's columns, so a result that overwrote its factor would show


def with_one_gradient_for_two_values(run, values, weight, gain, rotation):
    update = Branch(multiply(run, Rows(values), [weight], []))
    return normalize_sum(run, values, update, Norm(gain, None, 1e-5), torch.float32).values


def added_to_its_input(run, values, weight, gain, rotation):
    return multiply(run, Rows(values), [weight], [], addend=values)


def turned_first_and_last(run, values, weight, gain, rotation):
    (turned,) = rotate(run, [values], HeadShape(WIDTH // 3), rotation)
    return rotate(run, [multiply(run, Rows(turned), [weight], [gain])], HeadShape(WIDTH // 3), rotation)[0]


@pytest.mark.parametrize("function", [with_one_gradient_for_two_values, added_to_its_input, turned_first_and_last])
@pytest.mark.parametrize("is_native", [True, False])
def test_a_replay_equals_the_ops_one_by_one_and_leaves_what_it_was_given(function, is_native):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((7, WIDTH), (WIDTH, WIDTH), (WIDTH,))]
    angles, upstream = torch.randn(7, WIDTH // 6).repeat(1, 2), torch.randn(7, WIDTH)
    before = [tensor.clone() for tensor in (*leaves, upstream)]
    operands = Operands([leaves[0], angles.cos(), angles.sin()], leaves[1:])

    def on_operands(run, by_rows, fixed):
        return [function(run, by_rows[0], *fixed, Rotation(*by_rows[1:]))]

    (expected,) = on_operands(Eager(cpu_backend, torch.float32), operands.by_rows, operands.fixed)
    (found,) = Replays().run(on_operands, None, Setting(cpu_backend, torch.float32, is_native), operands)
    assert "UnderAutograd" in found.grad_fn.name()
    results = [[own, *torch.autograd.grad(own, leaves, upstream, materialize_grads=True)] for own in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    assert all(map(torch.equal, before, (*leaves, upstream)))
