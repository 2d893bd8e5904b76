"""The one interface that the Triton, CPU and torch backends implement, with its arguments and results.

Everything here is the work between two matrix products, on packed [rows, width] tensors and without autograd. A
backend is a module with these names. Each kernel reads any mix of float dtypes, accumulates in fp32 (float64 in the
torch backend, if it is given that), and changes no argument unless it says so. Sums over rows come back in fp32.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Dropout(NamedTuple):
    """The mask is a function of the seed, the site and the position, so a backward pass makes it again."""

    seed: Tensor | None = None  # one int64; None means no dropout
    site: int = 0  # tells apart the dropouts that share a seed
    rate: float = 0.0


NO_DROPOUT = Dropout()


class Sequences(NamedTuple):
    """Which queries attend to which keys. The tensors are contiguous int32."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seqused_k: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int
    window: int | None = None

    @property
    def number(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor | None
    eps: float
    centered: bool = True  # LayerNorm subtracts a row's mean, and RMSNorm does not.


class Rotation(NamedTuple):
    """[rows, head_dim] each, with two equal halves."""

    cos: Tensor
    sin: Tensor


class Heads(NamedTuple):
    """[tokens, heads, head_dim] each. They may be views of one projection.

    `k` and `v` may have fewer heads than `q`. Each then serves a run of adjacent query heads.
    """

    q: Tensor
    k: Tensor
    v: Tensor


class Distances(NamedTuple):
    """Learned terms that attention adds for each distance d, which is a query's position minus its key's:

        score = scale (q·k + q·keys[reach + d] + queries[reach + d]·k) + bias[reach + d]

    Every row must be a query, no sequence may be longer than `reach`, and there must be a key head for each query head.
    """

    bias: Tensor | None = None  # [heads, 2 reach]
    keys: Tensor | None = None  # [2 reach, heads, head_dim] in the queries' dtype, as is the next
    queries: Tensor | None = None

    @property
    def reach(self) -> int:
        """0 if there are no terms."""
        if self.bias is not None:
            return self.bias.shape[1] // 2
        table = self.queries if self.keys is None else self.keys
        return 0 if table is None else table.shape[0] // 2


NO_DISTANCES = Distances()


class AttentionGradients(NamedTuple):
    """One [tokens, width] matrix for each product that made the heads, and the terms' gradients in fp32 or wider."""

    q: Tensor
    k: Tensor | None  # None if it has the next columns of the matrix before it, and likewise for `v`
    v: Tensor | None
    distances: Distances

    @property
    def by_product(self) -> tuple[Tensor, ...]:
        return tuple([matrix for matrix in (self.q, self.k, self.v) if matrix is not None])


class Attended(NamedTuple):
    output: Tensor  # [queries, heads, head_dim], contiguous
    log_sum_exp: Tensor  # [heads, queries]; only the same backend's backward pass can read it


class NormState(NamedTuple):
    """What a norm's backward pass needs."""

    normalized: Tensor  # before gain and shift, in the dtype of the output's copy, or without one in the output's
    inverse_deviation: Tensor  # [rows]


class Normed(NamedTuple):
    output: Tensor
    state: NormState | None  # if `save` was set
    total: Tensor | None  # the sum that was normalised, in fp32 or wider, if `keep_total` was set
    copy: Tensor | None = None  # the output again, in `copy_dtype`, from a backend that writes both in one pass


class NormGradients(NamedTuple):
    total: Tensor  # of the sum, and so of the residual
    branch: Tensor | None  # of the values before their dropout, if `branch_dtype` was given
    sums: Tensor  # [3, width]: of the gain, the shift and the bias


class ActivationGradients(NamedTuple):
    values: Tensor
    bias: Tensor


class Kernels(Protocol):
    NAME: str
    CLASS_ALIGNMENT: int  # The loss pads the vocabulary to a multiple of this.
    JOINS_WEIGHTS: bool  # Copying Q's, K's and V's weights together pays for itself even where they need no cast.
    RECORDS: bool  # The launchers of a layer's kernels take slots too, as mlmfast/recording has them.

    def variant(self, longest: int) -> Hashable:
        """All that its launchers' choices depend on, beside their arguments' dtypes and widths."""

    def draw_seed(self, device: torch.device) -> Tensor:
        """A seed for `Dropout` on that device, from torch's generator, so that `torch.manual_seed` sets it."""

    def cast_and_join(self, tensors: list[Tensor], *, counts: list[int], dtype: torch.dtype) -> list[Tensor]:
        """Copies in `dtype`. Each result joins the next `count` tensors along their rows."""

    def gather_rows(self, values: Tensor, *, index: Tensor, dtype: torch.dtype) -> Tensor:
        """values[index] in `dtype`, with zeros where the int32 index is -1."""

    def scale_rows(self, values: Tensor, *, factor: float, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        """factor values + addend, in `dtype`."""

    def column_sum(self, values: Tensor) -> Tensor:
        """The sum of all rows."""

    def segment_means(self, values: Tensor, *, boundaries: Tensor) -> Tensor:
        """The mean of each run of rows between two int32 boundaries, in fp32. An empty run gives zeros."""

    def embeddings(
        self,
        tables: list[Tensor],
        *,
        ids: list[Tensor | None],
        norm: Norm,
        dropout: Dropout,
        dtype: torch.dtype,
        save: bool,
        copy_dtype: torch.dtype | None = None,
    ) -> Normed:
        """dropout(norm(the sum of one row of each table)), for up to three tables.

        The ids are int32 and already checked. A table without ids has one row for each token. `copy_dtype` is as for
        `residual_norm`.
        """

    def table_gradients(
        self, gradient: Tensor, *, ids: list[Tensor], sizes: list[int], padding_ids: list[int], onto: Tensor | None
    ) -> list[Tensor]:
        """For each table, its [size, width] gradient: the rows of `gradient` summed by id. A padding id may be -1.

        `onto` is an fp32 gradient that the first table already has. It is added to in place, and returned. A compiled
        graph may not give one.
        """

    def residual_norm(
        self,
        values: Tensor,
        *,
        bias: Tensor | None,
        dropout: Dropout,
        residual: Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        keep_total: bool,
        save: bool,
        copy_dtype: torch.dtype | None = None,
    ) -> Normed:
        """norm(total) in `dtype`, where total = dropout(values + bias) + residual.

        `copy_dtype` says that products will read the output in that narrower dtype. A backend that would need a pass of
        its own for such a copy gives none, and leaves the cast to whoever needs it.
        """

    def norm_backward(
        self,
        grad_output: Tensor,
        *,
        state: NormState,
        gain: Tensor,
        centered: bool,
        dropout: Dropout,
        dropout_after: bool,
        grad_kept_total: Tensor | None,
        total_dtype: torch.dtype,
        branch_dtype: torch.dtype | None,
    ) -> NormGradients:
        """The backward pass of `residual_norm`, or with `dropout_after` that of `embeddings`.

        `branch_dtype` must be given if there is a dropout before the norm. Without one, the branch's gradient equals
        the total's, and is worth asking for only in another dtype.
        """

    def bias_activation(self, values: Tensor, *, bias: Tensor | None, function: str) -> Tensor:
        """function(values + bias), for "gelu", "gelu_tanh" or "silu"."""

    def bias_activation_backward(
        self, grad_output: Tensor, *, values: Tensor, bias: Tensor | None, function: str
    ) -> ActivationGradients: ...

    def gated_activation(self, values: Tensor, *, function: str, dropout: Dropout) -> Tensor:
        """dropout(function(x) y), where a row of the values is x and then y."""

    def gated_activation_backward(
        self, grad_output: Tensor, *, values: Tensor, function: str, dropout: Dropout
    ) -> Tensor: ...

    def rotate_(self, vectors: Tensor, *, rotation: Rotation, heads: int, back: bool) -> None:
        """Turns the first `heads` heads of a contiguous [rows, all heads, head_dim] in place. `back` undoes it."""

    def attention(
        self, heads: Heads, *, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout
    ) -> Attended:
        """dropout(softmax(scores)) v. A query without keys, or after the last boundary, gives zeros."""

    def attention_backward(
        self,
        grad_output: Tensor,
        *,
        heads: Heads,
        attended: Attended,
        sequences: Sequences,
        scale: float,
        distances: Distances,
        dropout: Dropout,
        products: int,
    ) -> AttentionGradients:
        """`products` says how many made the heads: 1 for QKV, 2 for Q and KV, and 3 for one each."""

    def cross_entropy_rows(
        self, logits: Tensor, *, labels: Tensor, classes: int, smoothing: float, gradient: bool, upstream: Tensor | None
    ) -> Tensor:
        """Each row's loss over its first `classes` logits, or 0 where its int32 label is -1.

        With `gradient`, the contiguous logits become their own gradient, times each row's `upstream` if there is one.
        """
