"""The public ops and the model under tools that cannot see into a kernel."""

import pytest
import torch
import transformers

from mlmfast import ops
from tests.helpers.support import DEVICE, assert_same_output, integers, tiny_stock, with_ours


class BothOps(torch.nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.reduction = reduction

    def forward(self, q, weight, labels, boundaries):
        attended = ops.attention(q, q, q, boundaries, boundaries, 7, 7, window=3).flatten(1)
        return ops.masked_linear_cross_entropy(attended, weight, labels, reduction=self.reduction, label_smoothing=0.1)


def drawn_inputs(boundaries):
    labels = torch.where(torch.arange(10) % 3 > 0, torch.randint(5, (10,)), -100).to(DEVICE)
    return torch.randn(10, 2, 4, device=DEVICE), torch.randn(5, 8, device=DEVICE), labels, integers(boundaries)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tool", ["export", "trace"])
def test_a_traced_program_gives_the_eager_result_on_other_inputs(tool, reduction):
    module, example = BothOps(reduction), drawn_inputs([0, 3, 10])
    with pytest.warns(UserWarning, match="runs as torch's own ops"):
        traced = torch.export.export(module, example).module() if tool == "export" else torch.jit.trace(module, example)
    others = drawn_inputs([0, 6, 9])
    assert_same_output(traced(*others), module(*others))


def test_vmap_over_attention():
    stacked, boundaries = torch.randn(3, 10, 2, 4, device=DEVICE), integers([0, 3, 10])

    def attend(q):
        return ops.attention(q, q, q, boundaries, boundaries, 7, 7)

    with pytest.warns(UserWarning, match="ops.attention runs as torch's own ops"):
        mapped = torch.vmap(attend)(stacked)
    assert_same_output(mapped, torch.stack([attend(q) for q in stacked]))


@pytest.mark.host
def test_on_the_cpu_attentions_output_may_be_changed_in_place():
    q, boundaries = torch.randn(10, 2, 4, requires_grad=True), torch.tensor([0, 3, 10])
    once, twice = (ops.attention(q, q, q, boundaries, boundaries, 7, 7) for _ in range(2))
    twice *= 2
    assert torch.equal(torch.autograd.grad(twice.sum(), q)[0], 2 * torch.autograd.grad(once.sum(), q)[0])


@pytest.mark.parametrize("kind", [transformers.BertModel, transformers.ModernBertModel])
def test_a_vectorized_jacobian_equals_stocks(kind, backend):
    embeds = torch.randn(1, 4, 48, device=DEVICE)
    expected, found = (
        torch.autograd.functional.jacobian(
            lambda given, model=model: model(inputs_embeds=given)[0][0, 0, :3], embeds, vectorize=True
        )
        for model in with_ours(tiny_stock(kind))
    )
    assert_same_output(found, expected)
