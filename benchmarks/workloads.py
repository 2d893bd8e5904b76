"""One representative call for each entry of the launch tables, at the sizes of a base model's step."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import transformers

from mlmfast.kernels import triton_backend as kernels
from mlmfast.kernels.interface import (
    NO_DISTANCES,
    NO_DROPOUT,
    Distances,
    Dropout,
    Heads,
    Norm,
    NormState,
    Rotation,
    Sequences,
)

WIDTH, HEADS, VOCAB_SIZE = 768, 12, 30522
Workload = Callable[[], object]


def spread_lengths(count: int, longest: int) -> list[int]:
    """A half-empty batch: lengths spread evenly from 1/16 to 15/16 of the longest allowed."""
    return torch.linspace(longest / 16, longest * 15 / 16, count).round().clamp(min=1).long().tolist()


def workload(
    entry: str, device: torch.device, tokens: int = 16384, sharing: int = 1, head_dim: int | None = None
) -> Workload:
    """By default, attention's heads are the widest that the entry serves."""
    if entry.startswith("attention"):
        return _attention(entry, device, tokens, sharing, head_dim)
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    below = partial(torch.randint, device=device, dtype=torch.int32)
    hidden, other, vector = normal(tokens, WIDTH), normal(tokens, WIDTH), normal(4 * WIDTH).float()
    gain, labelled = vector[:WIDTH], tokens * 3 // 20
    norm, dropout = Norm(gain, gain, 1e-12), _dropout(device)
    norm_backward = partial(
        kernels.norm_backward,
        state=NormState(other, normal(tokens).float()),
        gain=gain,
        centered=True,
        dropout_after=False,
        total_dtype=torch.float32,
        branch_dtype=hidden.dtype,
    )
    dtypes = {"dtype": torch.float32, "copy_dtype": hidden.dtype}  # of the stream, and of the products
    sizes = [VOCAB_SIZE, 2, 512]
    ids = [below(size, (tokens,)) for size in sizes]
    match entry:
        case "embeddings":
            tables = [normal(size, WIDTH).float() for size in sizes]
            return partial(kernels.embeddings, tables, ids=ids, norm=norm, dropout=dropout, save=True, **dtypes)
        case "table_gradients":
            return partial(kernels.table_gradients, hidden, ids=ids, sizes=sizes, padding_ids=[-1] * 3, onto=None)
        case "residual_norm":
            return partial(
                kernels.residual_norm,
                hidden,
                bias=gain,
                dropout=dropout,
                residual=other.float(),
                norm=norm,
                keep_total=False,
                save=True,
                **dtypes,
            )
        case "norm_backward":
            return partial(norm_backward, hidden.float(), dropout=dropout, grad_kept_total=None)
        case "bias_activation":
            return partial(kernels.bias_activation, normal(tokens, 4 * WIDTH), bias=vector, function="gelu")
        case "bias_activation_backward":
            upstream, values = normal(tokens, 4 * WIDTH), normal(tokens, 4 * WIDTH)
            return partial(kernels.bias_activation_backward, upstream, values=values, bias=vector, function="gelu")
        case "pre_norm_backward":
            return partial(norm_backward, hidden, dropout=NO_DROPOUT, grad_kept_total=other.float())
        case "gated_activation":
            return partial(kernels.gated_activation, normal(tokens, 3 * WIDTH), function="gelu", dropout=NO_DROPOUT)
        case "gated_activation_backward":
            upstream, values = normal(tokens, 3 * WIDTH // 2), normal(tokens, 3 * WIDTH)
            return partial(
                kernels.gated_activation_backward, upstream, values=values, function="gelu", dropout=NO_DROPOUT
            )
        case "rotary":
            table = normal(tokens, 64).float().cos()
            vectors = normal(tokens, 3 * HEADS, 64)
            return partial(kernels.rotate_, vectors, rotation=Rotation(table, table), heads=2 * HEADS, back=False)
        case "gather_rows":
            index = torch.randperm(tokens, device=device).int()
            return partial(kernels.gather_rows, hidden, index=index, dtype=torch.float32)
        case "column_sum":
            return partial(kernels.column_sum, normal(tokens, 3 * WIDTH))
        case "cross_entropy":
            return partial(
                kernels.cross_entropy_rows,
                normal(labelled, 30528),
                labels=ids[0][:labelled],
                classes=VOCAB_SIZE,
                smoothing=0.0,
                gradient=True,
                upstream=None,
            )
    raise ValueError(f"no workload for the table entry {entry!r}")


def _attention(entry: str, device: torch.device, tokens: int, sharing: int, head_dim: int | None) -> Workload:
    kernel, case, kind = [*entry.split("/"), "dropout"][:3]
    longest = min({"to_32": 32, "to_128": 128, "long": 4096}.get(case, 512), tokens)
    # Three quarters of the tokens in full sequences, and the rest in ragged ones.
    lengths = [longest] * max(1, tokens * 3 // 4 // longest) + spread_lengths(tokens // 2 // longest, longest)
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    head_dim = head_dim or (128 if case.endswith("wide") else 64)
    dtype = torch.float32 if case.startswith("fp32") else torch.bfloat16
    q, k, v = torch.randn(sum(lengths), 3, WIDTH // head_dim, head_dim, device=device, dtype=dtype).unbind(1)
    heads = Heads(q, k[:, : k.shape[1] // sharing], v[:, : v.shape[1] // sharing])
    sequences = Sequences(cu_seqlens, cu_seqlens, cu_seqlens.diff(), longest, longest)
    table = torch.randn(2 * longest, *q.shape[1:], device=device, dtype=dtype)
    bias = torch.randn(q.shape[1], 2 * longest, device=device)
    terms = {"tables": Distances(keys=table, queries=table), "bias": Distances(bias)}
    options = {
        "distances": terms.get(kind, NO_DISTANCES),
        "sequences": sequences,
        "scale": head_dim**-0.5,
        "dropout": NO_DROPOUT if kind == "plain" else _dropout(device),
    }
    if kernel == "attention_forward":
        return partial(kernels.attention, heads, **options)
    attended = kernels.attention(heads, **options)
    upstream = torch.randn_like(attended.output)
    return partial(kernels.attention_backward, upstream, heads=heads, attended=attended, products=1, **options)


def _dropout(device: torch.device) -> Dropout:
    return Dropout(torch.ones(1, dtype=torch.int64, device=device), 1, 0.1)


def numbered_tokenizer(size: int = VOCAB_SIZE) -> transformers.BertTokenizer:
    """After the special tokens, each token is its own id in digits. One in five continues a word."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *("##" * (at % 5 == 0) + str(at) for at in range(5, size))]
    return transformers.BertTokenizer({word: index for index, word in enumerate(words)})


def with_offsets(input_ids: list[int], word_ids: list[int]) -> dict[str, list]:
    """An example for transformers' whole-word collator, which finds words by the gaps between tokens' offsets."""
    offsets = [(at + word, at + word + 1) if word >= 0 else (0, 0) for at, word in enumerate(word_ids)]
    return {
        "input_ids": input_ids,
        "offset_mapping": offsets,
        "special_tokens_mask": [int(own < 0) for own in word_ids],
    }
