"""One representative call for each entry of the launch tables, at the sizes of a BERT-base or ModernBERT-base step."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import transformers

from mlmfast.kernels import embeddings, gated_gelu, gelu, layer_norm, rotary, rows
from mlmfast.kernels.attention_backward import attention_backward
from mlmfast.kernels.attention_forward import attention_forward
from mlmfast.kernels.cross_entropy import cross_entropy_rows

WIDTH, HEADS, VOCAB_SIZE = 768, 12, 30522
Workload = Callable[[], object]


def spread_lengths(count: int, longest: int) -> list[int]:
    """A half-empty batch: lengths spread evenly from 1/16 to 15/16 of the longest allowed."""
    return torch.linspace(longest / 16, longest * 15 / 16, count).round().clamp(min=1).long().tolist()


def workload(entry: str, device: torch.device, tokens: int = 16384) -> Workload:
    if entry.startswith("attention"):
        return _attention(entry, device, tokens)
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    below = partial(torch.randint, device=device, dtype=torch.int32)
    hidden, other, vector = normal(tokens, WIDTH), normal(tokens, WIDTH), normal(4 * WIDTH).float()
    gain, dropout, labelled = (
        vector[:WIDTH],
        (torch.ones(1, dtype=torch.int64, device=device), 1, 0.1),
        tokens * 3 // 20,
    )
    sizes = [VOCAB_SIZE, 2, 512]
    ids = [below(size, (tokens,)) for size in sizes]
    match entry:
        case "embeddings":
            tables = [normal(size, WIDTH).float() for size in sizes]
            return partial(embeddings.embeddings, tables, ids, gain, gain, 1e-12, *dropout, torch.bfloat16, True)
        case "table_gradients":
            return partial(embeddings.table_gradients, hidden, ids, sizes, [-1] * 3)
        case "residual_norm":
            return partial(layer_norm.residual_norm, hidden, gain, other, gain, gain, 1e-12, *dropout, True)
        case "norm_backward":
            return partial(layer_norm.norm_backward, hidden, False, other, normal(tokens).float(), gain, *dropout)
        case "bias_gelu":
            return partial(gelu.bias_gelu, normal(tokens, 4 * WIDTH), vector, False)
        case "bias_gelu_backward":
            return partial(gelu.bias_gelu_backward, normal(tokens, 4 * WIDTH), normal(tokens, 4 * WIDTH), vector, False)
        case "pre_norm_backward":
            saved = (other, normal(tokens).float(), gain)
            return partial(layer_norm.pre_norm_backward, hidden, other.float(), True, *saved, None, 0, 0.0)
        case "gated_gelu":
            return partial(gated_gelu.gated_gelu, normal(tokens, 3 * WIDTH), False, None, 0, 0.0)
        case "gated_gelu_backward":
            upstream, values = normal(tokens, 3 * WIDTH // 2), normal(tokens, 3 * WIDTH)
            return partial(gated_gelu.gated_gelu_backward, upstream, values, False, None, 0, 0.0)
        case "rotary":
            table = normal(tokens, 64).float().cos()
            return partial(rotary.rotate_, normal(tokens, 3, HEADS, 64), table, table, False)
        case "gather_rows":
            return partial(rows.gather_rows, hidden, torch.randperm(tokens, device=device).int(), torch.float32)
        case "column_sum":
            return partial(rows.column_sum, normal(tokens, 3 * WIDTH))
        case "cross_entropy":
            return partial(cross_entropy_rows, normal(labelled, 30528), ids[0][:labelled], VOCAB_SIZE, 0.0, True)
    raise ValueError(f"no workload for the table entry {entry!r}")


def _attention(entry: str, device: torch.device, tokens: int) -> Workload:
    kernel, case, *kind = entry.split("/")
    longest = min({"to_32": 32, "to_128": 128, "long": 4096}.get(case, 512), tokens)
    # Three quarters of the tokens in full sequences, and the rest in ragged ones.
    lengths = [longest] * max(1, tokens * 3 // 4 // longest) + spread_lengths(tokens // 2 // longest, longest)
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    head_dim, dtype = 128 if case == "wide" else 64, torch.float32 if case == "fp32" else torch.bfloat16
    q, k, v = torch.randn(sum(lengths), 3, WIDTH // head_dim, head_dim, device=device, dtype=dtype).unbind(1)
    dropout = (None, 1, 0.0) if kind == ["plain"] else (torch.ones(1, dtype=torch.int64, device=device), 1, 0.1)
    arguments = (q, k, v, cu_seqlens, cu_seqlens, cu_seqlens.diff(), longest, longest, None, head_dim**-0.5, *dropout)
    if kernel == "attention_forward":
        return partial(attention_forward, *arguments)
    output, log_sum_exp = attention_forward(*arguments)
    return partial(attention_backward, torch.randn_like(output), True, output, log_sum_exp, *arguments)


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
