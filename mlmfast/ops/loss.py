"""ops.masked_linear_cross_entropy: only labelled rows reach the vocabulary, and no logits outlive their chunk."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.checks import FLOAT_DTYPES, INDEX_DTYPES, check_integer, check_rate, check_tensor
from mlmfast.kernels.cpu_products import rounds_right_factor
from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.memory import cast, in_memory
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.packing import Limits, pack
from mlmfast.kernels.products import add_product_, product
from mlmfast.ops import differentiable
from mlmfast.ops.backend import compute_dtype, load_backend, select_backend
from mlmfast.ops.first_order import first_order
from mlmfast.ops.passes.rows import RowMap
from mlmfast.ops.tracing import is_traced, warn_of_plain_ops

# Every chunk reads all the weights, so chunks should be large. This is 8,793 rows of BERT's logits in bf16.
CHUNK_BYTES = 512 * 2**20
_LABELS_PER_BLOCK = 1024


class _Wanted(NamedTuple):
    """Which gradients to make."""

    rows: bool
    weight: bool
    bias: bool


class _Results(NamedTuple):
    """All summed in fp32 or wider. A gradient that is not wanted is None."""

    losses: Tensor  # of each row
    grad_rows: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def masked_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    max_labels: int | None = None,
) -> Tensor:
    """The cross-entropy of `hidden @ weight.T + bias`, computed only where the label is not `ignore_index`.

    Args:
        hidden: `[..., width]`, with `labels` of shape `[...]` and `weight` of shape `[classes, width]`.
        reduction: `mean`, `sum` or `none` (the shape of `labels`, zeros where ignored). No labels give 0.
        max_labels: a bound on the number of labels. With it nothing is read back from a card, and a bad label
            or an overflow is reported by a device assertion.

    The result is float32, or float64 for float64 input.
    """
    check_tensor("weight", weight, FLOAT_DTYPES, ["classes", "width"])
    device, dtype = weight.device, compute_dtype(weight.device, weight.dtype)
    check_tensor("labels", labels, INDEX_DTYPES, device=device)
    check_tensor("hidden", hidden, FLOAT_DTYPES, [*labels.shape, weight.shape[1]], device)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, weight.shape[:1], device)
    for name, tensor in (("hidden", hidden), ("bias", bias)):
        if tensor is not None and compute_dtype(device, tensor.dtype) != dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {weight.dtype} like weight")
    if weight.numel() == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}, but needs at least one class and one column")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    check_rate("label_smoothing", label_smoothing)
    check_integer("ignore_index", ignore_index, least=-(2**63), most=2**63 - 1)
    if max_labels is not None:
        check_integer("max_labels", max_labels)
    if labels.numel() == 0:  # Zeros that autograd still connects to every input.
        nothing = F.linear(hidden, weight, bias).sum(-1, dtype=_sum_dtype(dtype))
        return nothing if reduction == "none" else nothing.sum()
    if is_traced():
        warn_of_plain_ops("ops.masked_linear_cross_entropy")
        logits = F.linear(hidden, weight, bias).to(_sum_dtype(dtype)).reshape(-1, weight.shape[0])
        losses = F.cross_entropy(
            logits,
            labels.flatten().long(),
            ignore_index=ignore_index,
            reduction="none",
            label_smoothing=label_smoothing,
        )
        if reduction == "none":
            return losses.view(labels.shape)
        return losses.sum() if reduction == "sum" else losses.sum() / (labels != ignore_index).sum().clamp(min=1)

    packed, _ = pack(
        labels.shape,
        device,
        Limits(class_count=weight.shape[0]),
        max_length=_LABELS_PER_BLOCK,
        labels=labels,
        ignore_index=ignore_index,
        max_labels=max_labels,
        read=max_labels is None,
    )
    backend = select_backend(device, dtype)
    hidden, weight, bias = in_memory(hidden), in_memory(weight), None if bias is None else in_memory(bias)
    labelled = RowMap(packed.row_of_slot, packed.slot_of_row)
    rows = differentiable.gather(backend, hidden.reshape(-1, weight.shape[1]), labelled, dtype)
    per_row = reduction == "none"
    loss = selected_cross_entropy(backend, rows, weight, bias, packed.selected_labels, float(label_smoothing), per_row)
    if per_row:
        spread = differentiable.gather(
            backend, loss[:, None], RowMap(packed.slot_of_row, packed.row_of_slot), loss.dtype
        )
        return spread.view(labels.shape).clone()  # A view of a Function's output could not be changed in place.
    return loss if reduction == "sum" else loss / packed.cu_selected[-1].clamp(min=1)


def selected_cross_entropy(
    backend: Kernels,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    smoothing: float = 0.0,
    per_row: bool = False,
) -> Tensor:
    """The losses, or their sum, of gathered rows in the compute dtype. Labels are checked, and -1 in spare rows."""
    # A sum's gradients are known but for one factor, so the forward pass makes them while it has the logits: three
    # products, not four. fp16 must wait for the factor, which is what keeps its small gradients from vanishing.
    early = torch.is_grad_enabled() and not per_row and rows.dtype != torch.float16
    wanted = _Wanted(
        rows=early and rows.requires_grad,
        weight=early and weight.requires_grad,
        bias=early and bias is not None and bias.requires_grad,
    )
    count, width = rows.shape
    logits_are_smaller = count * rows.element_size() <= width * weight.element_size()  # than the weight's gradient
    if any(wanted) and logits_are_smaller and _chunks(rows, len(weight)) == 1:
        return _CrossEntropyOfFewRows.apply(rows, weight, bias, labels, smoothing, backend)
    return _CrossEntropy.apply(rows, weight, bias, labels, smoothing, backend.NAME, wanted, per_row)


class _CrossEntropyOfFewRows(torch.autograd.Function):
    """For logits that are smaller than the weight's gradient. It keeps theirs, so the weight's is written only once."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float, backend: Kernels
    ) -> Tensor:
        ctx.backend, ctx.classes = backend, weight.shape[0]
        if backend.CLASS_ALIGNMENT == 1 and rounds_right_factor(rows, weight):
            bias = None if bias is None else cast(bias, rows.dtype)
        else:
            weight, bias = _compute_copies(backend, weight, bias, rows.dtype)
        losses, grad_logits = _losses_and_grad_logits(rows, weight, bias, labels, ctx.classes, smoothing, backend.NAME)
        # The rows' gradient is small, and making it now frees the weight's copy.
        grad_rows = product(grad_logits, weight, None, _sum_dtype(rows.dtype)) if rows.requires_grad else None
        ctx.save_for_backward(rows, grad_logits, grad_rows)
        return losses.sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        rows, grad_logits, grad_rows = ctx.saved_tensors
        _, weight_trained, bias_trained, *_ = ctx.needs_input_grad
        grad_weight, grad_bias = None, None
        if weight_trained:
            grad_weight = product(grad_logits.T, rows * upstream, None, _sum_dtype(rows.dtype))[: ctx.classes]
        if bias_trained:
            grad_bias = ctx.backend.column_sum(grad_logits)[: ctx.classes] * upstream
        return None if grad_rows is None else grad_rows * upstream, grad_weight, grad_bias, None, None, None


@opaque
def _losses_and_grad_logits(
    rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, classes: int, smoothing: float, backend_name: str
) -> tuple[Tensor, Tensor]:
    logits = product(rows, weight.T, bias)
    losses = load_backend(backend_name, rows.device).cross_entropy_rows(
        logits, labels=labels, classes=classes, smoothing=smoothing, gradient=True, upstream=None
    )
    return losses, logits


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        backend: str,
        wanted: _Wanted,
        per_row: bool,
    ) -> Tensor:
        results = _losses_and_gradients(rows, weight, bias, labels, None, smoothing, backend, wanted)
        ctx.early, ctx.smoothing, ctx.backend = any(wanted), smoothing, backend
        if ctx.early:
            ctx.save_for_backward(results.grad_rows, results.grad_weight, results.grad_bias)
        else:
            ctx.save_for_backward(rows, weight, bias, labels)
        return results.losses if per_row else results.losses.sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if ctx.early:  # Not in place: a second backward pass must find what was saved.
            grad_rows, grad_weight, grad_bias = (
                None if saved is None else saved * upstream for saved in ctx.saved_tensors
            )
        else:
            rows, weight, bias, labels = ctx.saved_tensors
            upstream = upstream.expand(labels.shape).contiguous()
            wanted = _Wanted(*ctx.needs_input_grad[:3])
            _, grad_rows, grad_weight, grad_bias = _losses_and_gradients(
                rows, weight, bias, labels, upstream, ctx.smoothing, ctx.backend, wanted
            )
        return grad_rows, grad_weight, grad_bias, None, None, None, None, None


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _compute_copy(tensor: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`, with zeros up to `length` along its first dimension."""
    classes = tensor.shape[0]
    if length == classes:
        return cast(tensor, dtype)
    padded = tensor.new_empty((length, *tensor.shape[1:]), dtype=dtype)
    padded[:classes].copy_(tensor)
    padded[classes:].zero_()
    return padded


def _compute_copies(
    backend: Kernels, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    classes = weight.shape[0]
    aligned = classes + -classes % backend.CLASS_ALIGNMENT
    return _compute_copy(weight, aligned, dtype), None if bias is None else _compute_copy(bias, aligned, dtype)


def _chunks(rows: Tensor, classes: int) -> int:
    rows_in_chunk = max(1, CHUNK_BYTES // (classes * rows.element_size()))
    return max(1, -(-rows.shape[0] // rows_in_chunk))


@opaque
def _losses_and_gradients(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    upstream: Tensor | None,
    smoothing: float,
    backend_name: str,
    wanted: _Wanted,
) -> _Results:
    backend, classes, sum_dtype = load_backend(backend_name, rows.device), weight.shape[0], _sum_dtype(rows.dtype)
    weight, bias = _compute_copies(backend, weight, bias, rows.dtype)
    chunks = _chunks(rows, len(weight))
    upstreams = [None] * chunks if upstream is None else upstream.tensor_split(chunks)
    losses, grad_rows, grad_weight, grad_bias = [], [], None, None
    for chunk, targets, factors in zip(rows.tensor_split(chunks), labels.tensor_split(chunks), upstreams, strict=True):
        logits = product(chunk, weight.T, bias)
        losses.append(
            backend.cross_entropy_rows(
                logits, labels=targets, classes=classes, smoothing=smoothing, gradient=any(wanted), upstream=factors
            )
        )
        if wanted.rows:
            grad_rows.append(product(logits, weight, None, sum_dtype))
        if wanted.weight and grad_weight is None:
            grad_weight = product(logits.T, chunk, None, sum_dtype)
        elif grad_weight is not None:
            grad_weight = add_product_(grad_weight, logits.T, chunk)
        if wanted.bias:
            grad_bias = backend.column_sum(logits) if grad_bias is None else grad_bias + backend.column_sum(logits)
        del logits  # Or it would still be there while the next chunk's are made.
    return _Results(
        losses=_joined(losses),
        grad_rows=_joined(grad_rows) if wanted.rows else None,
        grad_weight=None if grad_weight is None else grad_weight[:classes],
        grad_bias=None if grad_bias is None else grad_bias[:classes],
    )


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
