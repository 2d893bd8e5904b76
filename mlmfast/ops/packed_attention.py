"""ops.attention."""

import math

import torch
from torch import Tensor

from mlmfast.checks import FLOAT_DTYPES, INDEX_DTYPES, check_cu_seqlens, check_integer, check_rate, check_tensor
from mlmfast.kernels.interface import Dropout, Heads, Sequences
from mlmfast.kernels.memory import in_memory
from mlmfast.kernels.native import checked_boundaries
from mlmfast.kernels.torch_backend import rectangles
from mlmfast.ops import differentiable
from mlmfast.ops.backend import compute_dtype, select_backend
from mlmfast.ops.tracing import is_traced, warn_of_plain_ops

MAX_HEAD_DIM = 128


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dropout_p: float = 0.0,
    window: int | None = None,
    scale: float | None = None,
    seqused_k: Tensor | None = None,
) -> Tensor:
    """Bidirectional attention on packed `[tokens, heads, head_dim]` tensors, with `head_dim` up to 128.

    Sequence `i` has the queries `cu_seqlens_q[i]:cu_seqlens_q[i + 1]`, and likewise for keys. A query without
    keys, and any row after the last boundary, gives zeros and receives zero gradients.

    Args:
        dropout_p: the rate at which probabilities are dropped. `torch.manual_seed` sets the mask.
        window: keeps the keys at a distance of at most `window`. Needs equal query and key boundaries.
        scale: multiplies the scores; `head_dim ** -0.5` by default.
        seqused_k: how many of each sequence's rows are keys. The rest get zero key and value gradients.

    With mlmfast's kernels nothing waits for a card, and a bad boundary is reported by a device assertion.
    """
    check_tensor("q", q, FLOAT_DTYPES, ["tokens", "heads", "head_dim"])
    check_tensor("k", k, FLOAT_DTYPES, ["tokens", *q.shape[1:]], q.device)
    check_tensor("v", v, FLOAT_DTYPES, k.shape, q.device)
    q, k, v = (in_memory(tensor).to(compute_dtype(q.device, tensor.dtype)) for tensor in (q, k, v))
    check_tensor("k", k, [q.dtype])
    check_tensor("v", v, [q.dtype])
    check_integer("head_dim", int(q.shape[2]), least=1, most=MAX_HEAD_DIM)
    check_rate("dropout_p", dropout_p)
    scale = int(q.shape[2]) ** -0.5 if scale is None else scale
    if not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale}, but must be finite and above 0")
    sequences = _checked_sequences(
        q, k, Sequences(cu_seqlens_q, cu_seqlens_k, seqused_k, max_seqlen_q, max_seqlen_k, window)
    )
    if is_traced():
        warn_of_plain_ops("ops.attention")
        return rectangles.padded(Heads(q, k, v), sequences, float(scale), float(dropout_p))
    backend = select_backend(q.device, q.dtype)
    seed = backend.draw_seed(q.device) if dropout_p else None
    dropout = Dropout(seed, 0, float(dropout_p))
    output = differentiable.attention(backend, Heads(q, k, v), sequences, float(scale), dropout)
    # The backward pass reads the output. A copy may be changed in place, but on a card it would cost a launch.
    return output.clone() if output.requires_grad and backend.NAME != "triton" else output


def _checked_sequences(q: Tensor, k: Tensor, given: Sequences) -> Sequences:
    check_cu_seqlens("cu_seqlens_q", given.cu_seqlens_q, q.device)
    check_tensor("cu_seqlens_k", given.cu_seqlens_k, INDEX_DTYPES, given.cu_seqlens_q.shape, q.device)
    check_integer("max_seqlen_q", given.max_seqlen_q)
    check_integer("max_seqlen_k", given.max_seqlen_k)
    max_q, max_k = int(given.max_seqlen_q), int(given.max_seqlen_k)
    shared = given.cu_seqlens_q is given.cu_seqlens_k
    cu_q = checked_boundaries(given.cu_seqlens_q, q.shape[0], max_q, "cu_seqlens_q", "max_seqlen_q")
    if shared and k.shape[0] >= q.shape[0] and max_k >= max_q:
        cu_k = cu_q
    else:
        cu_k = checked_boundaries(given.cu_seqlens_k, k.shape[0], max_k, "cu_seqlens_k", "max_seqlen_k")
    window = given.window
    if window is not None:
        check_integer("window", window, most=2**63)
        window = min(int(window), max_k)
        if not shared:
            _require(cu_q == cu_k, "a window needs equal boundaries", "cu_seqlens_k", cu_k, "cu_seqlens_q has", cu_q)
    used = given.seqused_k
    if used is not None:
        check_tensor("seqused_k", used, INDEX_DTYPES, [cu_k.shape[0] - 1], q.device)
        lengths = cu_k.diff()
        in_range = (used >= 0) & (used <= lengths)
        _require(in_range, "seqused_k must be from 0 to the length", "seqused_k", used, "the length is", lengths)
        used = used.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    return Sequences(cu_q, cu_k, used, max_q, max_k, window)


def _require(holds: Tensor, rule: str, name: str, values: Tensor, limit_words: str, limits: Tensor) -> None:
    if holds.is_cuda or holds.is_meta or torch.compiler.is_compiling():
        torch._assert_async(holds.all(), f"mlmfast: {rule}")
    elif not holds.all():
        index = int(holds.int().argmin())
        raise ValueError(f"{rule}: {name}[{index}] is {int(values[index])}, and {limit_words} {int(limits[index])}")
