"""The launchers of csrc/cpu/attention_forward.h and csrc/cpu/attention_backward.h."""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.interface import Attended, Dropout, Heads, Sequences
from mlmfast.kernels.memory import empty
from mlmfast.kernels.opaque import opaque


def _run(
    kernel: str,
    heads: Heads,
    sequences: Sequences,
    scale: float,
    dropout: Dropout,
    inputs: dict[str, Tensor | None],
    outputs: dict[str, Tensor | None],
) -> None:
    """The kernels take a token's heads side by side, as one row."""
    _, head_count, head_dim = heads.q.shape
    shared = {
        "q": heads.q.flatten(1),
        "k": heads.k.flatten(1),
        "v": heads.v.flatten(1),
        "cu_seqlens_q": sequences.cu_seqlens_q,
        "cu_seqlens_k": sequences.cu_seqlens_k,
        "seqused_k": sequences.seqused_k,
    }
    settings = {"heads": head_count, "head_dim": head_dim, "window": sequences.window, "scale": scale}
    calls.run(kernel, shared | inputs, outputs, dropout=dropout, **settings)


def _by_name(attended: Attended) -> dict[str, Tensor | None]:
    return {"output": attended.output.flatten(1), "log_sum_exp": attended.log_sum_exp.view(-1)}


@opaque
def attention(heads: Heads, *, sequences: Sequences, scale: float, dropout: Dropout) -> Attended:
    queries, head_count, _ = heads.q.shape
    attended = Attended(empty(heads.q, heads.q.shape), empty(heads.q, (head_count, queries), torch.float32))
    _run("attention", heads, sequences, scale, dropout, inputs={}, outputs=_by_name(attended))
    return attended


@opaque
def attention_backward(
    grad_output: Tensor,
    *,
    heads: Heads,
    attended: Attended,
    sequences: Sequences,
    scale: float,
    dropout: Dropout,
    joined: bool,
) -> list[Tensor]:
    queries, keys, (_, head_count, head_dim) = heads.q.shape[0], heads.k.shape[0], heads.q.shape
    products = [(queries, 3)] if joined else [(queries, 1), (keys, 2)]
    gradients = [empty(heads.q, (rows, parts, head_count, head_dim)) for rows, parts in products]
    grad_q, grad_k, grad_v = (part for gradient in gradients for part in gradient.flatten(2).unbind(1))
    _run(
        "attention_backward",
        heads,
        sequences,
        scale,
        dropout,
        inputs={"grad_output": grad_output.flatten(1)} | _by_name(attended),
        outputs={"grad_q": grad_q, "grad_k": grad_k, "grad_v": grad_v},
    )
    return gradients
