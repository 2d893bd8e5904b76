"""Each kernel against the reference, forward and backward. `mlmfast check` and the kernel tests both run these.

A proof returns, for each result, the share of its tolerance that the kernel used. It passes at 1 or less.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend.matrices import multiply_into
from mlmfast.kernels.interface import Distances, Dropout, Heads, Kernels, Norm, Rotation, Sequences
from mlmfast.ops import differentiable
from mlmfast.ops.embeddings import Lookup, embeddings, look_up
from mlmfast.ops.loss import selected_cross_entropy
from mlmfast.ops.passes.activations import gate
from mlmfast.ops.passes.layer_norm import Branch, copy_dtype, normalize_sum, sum_and_normalize
from mlmfast.ops.passes.linear import multiply
from mlmfast.ops.passes.packed_attention import HeadShape
from mlmfast.ops.passes.rotary import rotate
from mlmfast.ops.passes.rows import RowMap, add_scaled
from mlmfast.ops.passes.runner import Eager, Rows
from mlmfast.reference import rowwise
from mlmfast.reference.attention import attention
from mlmfast.reference.dropout import hidden_keep_mask
from mlmfast.reference.loss import masked_linear_cross_entropy
from mlmfast.reference.tolerance import share_of_tolerance

Shares = dict[str, float]
SEED, SITE, EPS = 0x1234_5678_9ABC_DEF1, 3, 1e-12


def _triton_kernels() -> Kernels:
    from mlmfast.kernels import triton_backend

    return triton_backend


class Prover:
    """Proves one backend, by default Triton's, on inputs for one device and dtype from a generator of its own."""

    def __init__(
        self, device: torch.device | str, dtype: torch.dtype, seed: int = 0, kernels: Kernels | None = None
    ) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self.kernels = _triton_kernels() if kernels is None else kernels
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, self.dtype)

    def integers(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.device, torch.int32)

    def below(self, limit: int, count: int) -> Tensor:
        return self.integers(torch.randint(limit, (count,), generator=self.generator))

    def dropout(self, rate: float) -> Dropout:
        return Dropout(torch.tensor([SEED], device=self.device) if rate else None, SITE, rate)

    def keep_mask(self, rate: float, rows: int, width: int) -> Tensor | None:
        return hidden_keep_mask(SEED, SITE, rate, rows, width).to(self.device) if rate else None

    @property
    def run(self) -> Eager:
        return Eager(self.kernels, self.dtype)

    def compare(self, ours: Callable[..., Tensor], reference: Callable[..., Tensor], **inputs: Tensor) -> Shares:
        """Runs ours, the reference, and the reference in float64, each with the same upstream gradient."""
        results, upstream = [], None
        for function, dtype in ((ours, None), (reference, None), (reference, torch.float64)):
            leaves = [tensor.detach().to(dtype=dtype).requires_grad_() for tensor in inputs.values()]
            output = function(*leaves)
            upstream = self.normal(*output.shape) if upstream is None else upstream
            results.append([output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))])
        names = ["output", *(f"gradient of {name}" for name in inputs)]
        return {
            name: share_of_tolerance(*versions, gradient=name != "output")
            for name, *versions in zip(names, *results, strict=True)
        }

    def attention(
        self,
        queries: Sequence[int],
        keys: Sequence[int] | None = None,
        *,
        heads: int = 2,
        sharing: int = 1,
        head_dim: int = 64,
        used: Sequence[int] | None = None,
        window: int | None = None,
        rate: float = 0.0,
        tail: int = 0,
        terms: Sequence[str] = (),
    ) -> Shares:
        """Sequences of these lengths, then `tail` rows of NaN. Keys and values are strided views of one buffer.

        There are `heads` key heads, and `sharing` query heads for each. `terms` names fields of `Distances`.
        """
        keys = queries if keys is None else keys
        cu_q, cu_k = [0, *accumulate(queries)], [0, *accumulate(keys)]
        q = self.normal(cu_q[-1] + tail, heads * sharing, head_dim)
        kv = self.normal(cu_k[-1] + tail, 2, heads, head_dim)
        q[cu_q[-1] :], kv[cu_k[-1] :] = torch.nan, torch.nan
        seqused_k = None if used is None else self.integers(used)
        sequences = Sequences(self.integers(cu_q), self.integers(cu_k), seqused_k, max(queries), max(keys), window)
        options: dict[str, Any] = {"window": window, "seqused_k": used, "dropout_p": rate, "seed": SEED, "site": SITE}
        places = 2 * max(*queries, 1)
        tables = {
            term: self.normal(heads, places) if term == "bias" else self.normal(places, heads, head_dim)
            for term in terms
        }

        def ours(q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> Tensor:
            distances, dropout = Distances(**dict(zip(terms, given, strict=True))), self.dropout(rate)
            return differentiable.attention(self.kernels, Heads(q, k, v), sequences, head_dim**-0.5, dropout, distances)

        def reference(q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> Tensor:
            bias, key_table, query_table = Distances(**dict(zip(terms, given, strict=True)))
            return attention(q, k, v, cu_q, cu_k, bias=bias, key_table=key_table, query_table=query_table, **options)

        return self.compare(ours, reference, q=q, k=kv[:, 0], v=kv[:, 1], **tables)

    def cross_entropy(
        self, rows: int, width: int, classes: int, *, smoothing: float = 0.0, per_row: bool = False
    ) -> Shares:
        labels = self.below(classes, rows)
        labels[2::3] = -1
        options: dict[str, Any] = {"reduction": "none" if per_row else "sum", "label_smoothing": smoothing}
        return self.compare(
            lambda x, weight, bias: selected_cross_entropy(self.kernels, x, weight, bias, labels, smoothing, per_row),
            lambda x, weight, bias: masked_linear_cross_entropy(x, weight, labels, bias, ignore_index=-1, **options),
            hidden=self.normal(rows, width),
            weight=self.normal(classes, width, scale=2 * width**-0.5),
            bias=self.normal(classes),
        )

    def embeddings(self, rows: int, width: int, *, words: int = 50, rate: float = 0.0) -> Shares:
        """One word owns half of the rows, as the mask token owns many, and word 0 is the padding id."""
        word_ids = self.below(words, rows)
        word_ids[::2] = words - 1
        ids: list[Tensor | None] = [word_ids, self.below(2, rows), self.below(20, rows)]
        paddings, keep, dropout = [0, None, None], self.keep_mask(rate, rows, width), self.dropout(rate)

        def ours(words: Tensor, types: Tensor, positions: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
            lookups = [Lookup(*lookup) for lookup in zip((words, types, positions), ids, paddings, strict=True)]
            return embeddings(self.kernels, lookups, Norm(gain, shift, EPS), dropout, self.dtype).rows

        return self.compare(
            ours,
            lambda *x: rowwise.embeddings(list(x[:3]), ids, paddings, x[3], x[4], EPS, keep, rate),
            words=self.normal(words, width),
            types=self.normal(2, width),
            positions=self.normal(20, width),
            gain=self.normal(width),
            shift=self.normal(width),
        )

    def look_up(self, rows: int, width: int, *, words: int = 50) -> Shares:
        ids = self.below(words, rows)
        return self.compare(
            lambda table: look_up(self.kernels, Lookup(table, ids, padding_id=0), self.dtype).rows,
            lambda table: torch.nn.functional.embedding(ids, table, padding_idx=0),
            table=self.normal(words, width),
        )

    def residual_norm(self, rows: int, width: int, *, rate: float = 0.0) -> Shares:
        keep, dropout = self.keep_mask(rate, rows, width), self.dropout(rate)
        return self.compare(
            lambda x, bias, residual, gain, shift: differentiable.residual_norm(
                self.kernels, x, Norm(gain, shift, EPS), bias=bias, dropout=dropout, residual=residual
            ),
            lambda x, bias, residual, gain, shift: rowwise.residual_norm(
                x, bias, residual, gain, shift, EPS, keep, rate
            ),
            values=self.normal(rows, width),
            bias=self.normal(width),
            residual=self.normal(rows, width) + 3,
            gain=self.normal(width),
            shift=self.normal(width),
        )

    def embedded_stream(self, rows: int, width: int, *, rate: float = 0.0) -> Shares:
        """The embeddings as autocast runs them."""
        ids, keep, dropout = self.below(50, rows), self.keep_mask(rate, rows, width), self.dropout(rate)

        def ours(words: Tensor, gain: Tensor, shift: Tensor) -> Rows:
            lookups, norm, narrow = [Lookup(words, ids)], Norm(gain, shift, EPS), copy_dtype(words.dtype, self.dtype)
            embedded = embeddings(self.kernels, lookups, norm, dropout, words.dtype, copy_dtype=narrow)
            return Rows(embedded.rows, embedded.copy)

        return self._compare_streams(
            ours,
            lambda words, gain, shift: rowwise.embeddings([words], [ids], [None], gain, shift, EPS, keep, rate),
            words=self.normal(50, width).float(),
            gain=self.normal(width).float(),
            shift=self.normal(width).float(),
        )

    def post_norm_stream(self, rows: int, width: int, *, rate: float = 0.0) -> Shares:
        """The residual and its norm as autocast runs them."""
        keep, dropout = self.keep_mask(rate, rows, width), self.dropout(rate)

        def ours(values: Tensor, stream: Tensor, gain: Tensor, shift: Tensor) -> Rows:
            return normalize_sum(self.run, stream, Branch(values, None, dropout), Norm(gain, shift, EPS), stream.dtype)

        def reference(values: Tensor, stream: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
            return rowwise.residual_norm(values.to(stream.dtype), None, stream, gain, shift, EPS, keep, rate)

        return self._compare_streams(
            ours,
            reference,
            values=self.normal(rows, width),
            stream=self.normal(rows, width).float() + 3,
            gain=self.normal(width).float(),
            shift=self.normal(width).float(),
        )

    def _compare_streams(self, ours: Callable[..., Rows], reference: Callable[..., Tensor], **inputs: Tensor) -> Shares:
        """Both give an fp32 stream, which must be right as fp32. Its copy must be that stream, rounded, bit for bit.

        The gradients come through a product that reads the copy.
        """
        stream, copy = ours(*inputs.values())
        plain, exact = reference(*inputs.values()), reference(*(tensor.double() for tensor in inputs.values()))
        needs_no_copy = self.dtype == stream.dtype or self.kernels.NAME == "torch"
        is_rounded = needs_no_copy if copy is None else torch.equal(copy, stream.to(self.dtype))
        shares = {"stream": share_of_tolerance(stream, plain, exact), "copy": 0.0 if is_rounded else math.inf}

        def our_product(weight: Tensor, *leaves: Tensor) -> Tensor:
            return multiply(self.run, ours(*leaves), [weight], [])

        return shares | self.compare(
            our_product,
            lambda weight, *leaves: reference(*leaves).to(weight.dtype) @ weight.T,
            weight=self.normal(32, stream.shape[1], scale=stream.shape[1] ** -0.5),
            **inputs,
        )

    def pre_norm(self, rows: int, width: int, *, rate: float = 0.0, centered: bool = True) -> Shares:
        """The stream is fp32. Both results are read, so the backward kernel must join their gradients."""
        keep, dropout = self.keep_mask(rate, rows, width), self.dropout(rate)

        def reference(values: Tensor, stream: Tensor, gain: Tensor) -> Tensor:
            return torch.cat(rowwise.pre_norm(values, stream, gain, None, EPS, keep, rate, centered))

        def ours(values: Tensor, stream: Tensor, gain: Tensor) -> Tensor:
            total, normed = sum_and_normalize(
                self.run, stream, Branch(values, None, dropout), Norm(gain, None, EPS, centered)
            )
            return torch.cat([normed, total])

        return self.compare(
            ours,
            reference,
            values=self.normal(rows, width),
            stream=self.normal(rows, width).float() + 3,
            gain=self.normal(width),
        )

    def rms_norm(self, rows: int, width: int, *, rate: float = 0.0) -> Shares:
        return self.pre_norm(rows, width, rate=rate, centered=False)

    def gated_activation(self, rows: int, width: int, *, function: str = "gelu", rate: float = 0.0) -> Shares:
        keep, dropout = self.keep_mask(rate, rows, width), self.dropout(rate)
        return self.compare(
            lambda values: gate(self.run, [values], function, dropout),
            lambda values: rowwise.gated_activation(values, function, keep, rate),
            values=self.normal(rows, 2 * width, scale=2),
        )

    def rotary(self, rows: int, heads: int, head_dim: int, *, sharing: int = 1) -> Shares:
        angles = self.normal(rows, head_dim // 2, scale=3).float().repeat(1, 2)
        rotation = Rotation(angles.cos(), angles.sin())
        shape = HeadShape(head_dim, sharing)
        return self.compare(
            lambda qkv: rotate(self.run, [qkv.flatten(1)], shape, rotation)[0].view(qkv.shape),
            lambda qkv: torch.cat([rowwise.rotate(qkv[:, :-heads], rotation.cos, rotation.sin), qkv[:, -heads:]], 1),
            qkv=self.normal(rows, (sharing + 2) * heads, head_dim),
        )

    def bias_activation(self, rows: int, width: int, *, function: str = "gelu") -> Shares:
        return self.compare(
            lambda values, bias: differentiable.bias_activation(self.kernels, values, bias, function),
            lambda values, bias: rowwise.bias_activation(values, bias, function),
            values=self.normal(rows, width, scale=2),
            bias=self.normal(width),
        )

    def gather_rows(self, rows: int, width: int) -> Shares:
        """Half of the rows in a random order, and one spare."""
        chosen = torch.randperm(rows, generator=self.generator)[: rows // 2]
        inverse = torch.full((rows,), -1).index_copy(0, chosen, torch.arange(len(chosen)))
        row_map = RowMap(self.integers([*chosen.tolist(), -1]), self.integers(inverse))
        return self.compare(
            lambda values: differentiable.gather(self.kernels, values, row_map, self.dtype),
            lambda values: rowwise.gather_rows(values, row_map.sources),
            values=self.normal(rows, width),
        )

    def scaled_branch(self, rows: int, width: int) -> Shares:
        return self.compare(
            lambda stream, values: add_scaled(self.run, stream, values, 1.3),
            lambda stream, values: stream + 1.3 * values,
            stream=self.normal(rows, width).float(),
            values=self.normal(rows, width),
        )

    def column_sum(self, rows: int, width: int) -> Shares:
        """Of multiples of 2^-12, whose sums are exact in fp32 in any order, and in 16 bits are not."""
        values = ((self.normal(rows, width).double() * 2**12).round() / 2**12).to(self.dtype)
        ours = self.kernels.column_sum(values)
        return {"output": 0.0 if torch.equal(ours.double(), values.double().sum(0)) else math.inf}

    def segment_means(self, rows: int, width: int) -> Shares:
        """Of three runs, the second of which is empty, and with a spare row after them."""
        values, cut = self.normal(rows + 1, width), rows // 3
        ours = self.kernels.segment_means(values, boundaries=self.integers([0, cut, cut, rows]))

        def means(wide: Tensor) -> Tensor:
            return torch.stack([run.sum(0) / max(len(run), 1) for run in (wide[:cut], wide[:0], wide[cut:rows])])

        return {"output": share_of_tolerance(ours, means(values.float()), means(values.double()))}

    def product(self, rows: int, depth: int, columns: int) -> Shares:
        """The CPU's own product, with each factor plain and transposed, and with a bias or a sum to add to.

        Its sums are held to the rule for fp32. A result in bf16 must be those sums, rounded once.
        """
        left, right = self.normal(rows, depth), self.normal(depth, columns)
        bias, total = self.normal(columns), self.normal(rows, columns)
        transposed_left, transposed_right = left.T.contiguous().T, right.T.contiguous().T
        cases = {
            "plain": (left, right, None),
            "right transposed, with a bias": (left, transposed_right, bias),
            "left transposed, added to a sum": (transposed_left, right, total),
            "both transposed": (transposed_left, transposed_right, None),
        }
        if self.dtype == torch.bfloat16:
            unrounded = torch.randn(depth, columns, generator=self.generator)
            cases["right in fp32"] = (left, unrounded, None)
            cases["right in fp32 and transposed"] = (left, unrounded.T.contiguous().T, None)

        def ours(dtype: torch.dtype, first: Tensor, second: Tensor, addend: Tensor | None) -> Tensor:
            result = total.new_empty(total.shape, dtype=dtype)
            if addend is total:
                result.copy_(total)
            multiply_into(result, first, second, bias=bias if addend is bias else None, accumulate=addend is total)
            return result

        shares = {}
        for name, (first, second, addend) in cases.items():
            sums, rounded = ours(torch.float32, first, second, addend), second.to(self.dtype)
            plain, exact = first.float() @ rounded.float(), first.double() @ rounded.double()
            if addend is not None:
                plain, exact = plain + addend, exact + addend
            shares[name] = share_of_tolerance(sums, plain, exact)
            if self.dtype == torch.bfloat16:
                is_rounded_once = torch.equal(ours(self.dtype, first, second, addend), sums.to(self.dtype))
                shares[f"{name}, in bf16"] = 0.0 if is_rounded_once else math.inf
        return shares

    def cast_and_join(self, rows: int, width: int) -> Shares:
        """Three fp32 matrices, three vectors and a transposed matrix. The results must be torch's, bit for bit."""
        shapes = [(2 * rows, width), (rows, width), (rows, width)] + [(width,)] * 3 + [(width, rows)]
        *sources, last = (torch.randn(shape, generator=self.generator).to(self.device) for shape in shapes)
        results = self.kernels.cast_and_join([*sources, last.T], counts=[3, 3, 1], dtype=self.dtype)
        expected = {"matrices": torch.cat(sources[:3]), "vectors": torch.cat(sources[3:]), "transposed": last.T}
        return {
            name: 0.0 if result.dtype == self.dtype and torch.equal(result, wanted.to(self.dtype)) else math.inf
            for (name, wanted), result in zip(expected.items(), results, strict=True)
        }
