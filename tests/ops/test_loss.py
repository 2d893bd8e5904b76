"""ops.masked_linear_cross_entropy on every backend."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mlmfast import ops
from mlmfast.ops import loss as loss_module
from mlmfast.reference.loss import masked_linear_cross_entropy as reference
from mlmfast.reference.tolerance import share_of_tolerance
from mlmfast.selfcheck.proofs import Prover
from tests.helpers.support import DEVICE, DTYPES, assert_within_tolerance, saved_with_gaps

CLASSES, WIDTH = 203, 24


def leaves(rows=(3, 14)):
    shapes = [(*rows, WIDTH), (CLASSES, WIDTH), (CLASSES,)]
    return [(0.5 * torch.randn(shape, device=DEVICE)).requires_grad_() for shape in shapes]


def some_labels(rows=(3, 14), ignore_index=-100):
    return torch.where(torch.rand(rows) < 0.4, torch.randint(CLASSES, rows), ignore_index).to(DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("options", "bound"), [({}, None), ({"label_smoothing": 0.2, "ignore_index": 7}, 30)])
def test_matches_the_reference(backend, dtype, reduction, options, bound):
    labels, prover = some_labels(ignore_index=options.get("ignore_index", -100)), Prover(DEVICE, dtype)
    shares = prover.compare(
        lambda x, w, b: ops.masked_linear_cross_entropy(
            x, w, labels, b, reduction=reduction, max_labels=bound, **options
        ),
        lambda x, w, b: reference(x, w, labels, b, reduction=reduction, **options),
        hidden=prover.normal(14, 3, WIDTH).transpose(0, 1),
        weight=prover.normal(CLASSES, WIDTH, scale=0.3),
        bias=prover.normal(CLASSES),
    )
    assert_within_tolerance(shares)


def test_more_labels_than_one_block_lists_and_no_bias(backend):
    labels, prover = torch.full((2500,), -100, device=DEVICE), Prover(DEVICE, torch.float32)
    labels[::97] = 5
    shares = prover.compare(
        lambda x, w: ops.masked_linear_cross_entropy(x, w, labels, reduction="none"),
        lambda x, w: reference(x, w, labels, reduction="none"),
        hidden=prover.normal(2500, 8),
        weight=prover.normal(64, 8),
    )
    assert_within_tolerance(shares)


@pytest.mark.parametrize(("rows", "bound"), [((3, 14), None), ((3, 14), 0), ((3, 14), 5), ((0,), None)])
def test_no_labels_give_a_loss_of_zero_and_gradients_of_zeros(backend, rows, bound):
    hidden, weight, bias = leaves(rows)
    loss = ops.masked_linear_cross_entropy(
        hidden, weight, torch.full(rows, -100, device=DEVICE), bias, max_labels=bound
    )
    loss.backward()
    assert loss.item() == 0
    assert all(torch.equal(leaf.grad, torch.zeros_like(leaf)) for leaf in (hidden, weight, bias))


def test_unlabelled_rows_are_never_read(backend):
    (hidden, weight, bias), labels = leaves(), some_labels()
    expected = ops.masked_linear_cross_entropy(hidden, weight, labels, bias, max_labels=40)
    poisoned = hidden.masked_fill((labels == -100)[..., None], torch.nan)
    loss = ops.masked_linear_cross_entropy(poisoned, weight, labels, bias, max_labels=40)
    assert torch.equal(loss, expected)
    assert torch.equal(*(torch.autograd.grad(value, weight)[0] for value in (loss, expected)))


def results_under_autocast(function, tensors, labels, dtype, scale=1.0):
    hidden, weight, bias = tensors = [
        x.detach().to(torch.float64 if dtype is None else x.dtype).requires_grad_() for x in tensors
    ]
    with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
        loss = function(hidden, weight, labels, bias)
    return [loss, *torch.autograd.grad(loss * scale, tensors)]


def test_fp32_parameters_under_bf16_autocast(backend):
    tensors, labels = leaves(), some_labels()
    runs = [(ops.masked_linear_cross_entropy, torch.bfloat16), (reference, torch.bfloat16), (reference, None)]
    versions = zip(*(results_under_autocast(function, tensors, labels, dtype) for function, dtype in runs), strict=True)
    for index, (ours, plain, exact) in enumerate(versions):
        assert ours.dtype == torch.float32
        assert share_of_tolerance(ours, plain, exact, gradient=index > 0) <= 1


def test_small_fp16_gradients_survive_with_a_scaler_over_many_chunks(backend, monkeypatch):
    monkeypatch.setattr(loss_module, "CHUNK_BYTES", 1024)
    tensors, labels = leaves(), some_labels().clamp(max=99)
    tensors[2].data[100:] -= 14  # These classes' probabilities are below fp16's smallest number.
    runs = [(ops.masked_linear_cross_entropy, torch.float16), (reference, torch.float16), (reference, None)]
    ours, plain, exact = (results_under_autocast(own, tensors, labels, dtype, 2.0**15)[2][100:] for own, dtype in runs)
    assert ours.any(1).all()
    assert share_of_tolerance(ours, plain, exact, gradient=True) <= 1


@pytest.mark.parametrize(("frozen", "products"), [((), 3), ((1, 2), 2), ((0,), 2), ((0, 1, 2), 1)])
def test_frozen_inputs_get_no_gradient_and_cost_no_product(backend, frozen, products):
    tensors, labels = leaves(), some_labels()
    for index in frozen:
        tensors[index].requires_grad_(False)
    # FlopCounterMode cannot read `mm(out_dtype=)`, which fp32 does not use.
    with FlopCounterMode(display=False) as counter:
        loss = ops.masked_linear_cross_entropy(tensors[0], tensors[1], labels, tensors[2])
        if loss.requires_grad:
            loss.backward()
    padded_classes = 256 if backend == "triton" else CLASSES
    assert counter.get_total_flops() == products * 2 * int((labels != -100).sum()) * WIDTH * padded_classes
    assert [tensor.grad is None for tensor in tensors] == [index in frozen for index in range(3)]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("how", ["backward twice", "in place"])
def test_twice_the_gradient(backend, how, reduction):
    (hidden, weight, bias), labels = (tensors := leaves()), some_labels()
    once = torch.autograd.grad(
        ops.masked_linear_cross_entropy(hidden, weight, labels, bias, reduction=reduction).sum(), tensors
    )
    loss = ops.masked_linear_cross_entropy(hidden, weight, labels, bias, reduction=reduction)
    if how == "in place":
        loss *= 2
    else:
        loss.sum().backward(retain_graph=True)
    loss.sum().backward()
    assert all(torch.equal(tensor.grad, 2 * gradient) for tensor, gradient in zip(tensors, once, strict=True))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_saved_tensors_may_come_back_with_gaps(backend, reduction):
    (hidden, weight, bias), labels = (tensors := leaves()), some_labels()
    expected = ops.masked_linear_cross_entropy(hidden, weight, labels, bias, reduction=reduction).sum()
    with saved_with_gaps():
        found = ops.masked_linear_cross_entropy(hidden, weight, labels, bias, reduction=reduction).sum()
    torch.testing.assert_close(torch.autograd.grad(found, tensors), torch.autograd.grad(expected, tensors))


def test_float64_passes_gradcheck():
    hidden, weight, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(4, 3), (5, 3), 5]
    )
    labels = torch.tensor([1, -100, 4, 0])
    assert torch.autograd.gradcheck(
        lambda x, w, b: ops.masked_linear_cross_entropy(x, w, labels, b, label_smoothing=0.1), (hidden, weight, bias)
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.tensor([[1, 9], [0, 0]])}, ValueError, r"labels\[0, 1\] is 9, outside 0 to 8"),
        (
            {"labels": torch.tensor([[1, 2], [-1, 0]]), "max_labels": 4},
            ValueError,
            r"labels\[1, 0\] is -1, outside 0 to 8",
        ),
        ({"labels": torch.tensor([[1, 2**32], [0, 0]])}, ValueError, "is 4294967296, outside 0 to 8"),
        ({"labels": torch.zeros(2, 2)}, TypeError, "labels has dtype torch.float32"),
        ({"labels": torch.tensor([1, 2, 3])}, ValueError, r"hidden has shape \[2, 2, 4\], but must be \[3, 4\]"),
        ({"bias": torch.zeros(8)}, ValueError, r"bias has shape \[8\], but must be \[9\]"),
        (
            {"hidden": torch.zeros(2, 2, 4).half()},
            TypeError,
            "hidden has dtype torch.float16, but must be torch.float32",
        ),
        ({"hidden": torch.zeros(2, 2, 4, device="meta")}, ValueError, "hidden is on meta, but must be on cpu"),
        ({"max_labels": 2}, ValueError, "max_labels is 2, but there are 3 labelled positions"),
        ({"max_labels": -1}, ValueError, "max_labels is -1, outside 0"),
        ({"label_smoothing": -0.1}, ValueError, "label_smoothing is -0.1, outside 0 to 1"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {
        "hidden": torch.zeros(2, 2, 4),
        "weight": torch.zeros(9, 4),
        "labels": torch.tensor([[1, -100], [0, 8]]),
    }
    with pytest.raises(error, match=message):
        ops.masked_linear_cross_entropy(**arguments | change)
