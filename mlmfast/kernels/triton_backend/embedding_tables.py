"""Up to three embedding lookups, their sum, LayerNorm and dropout in one kernel; and the tables' gradients.

The gradients use no atomics, so they repeat bit for bit. The ids are sorted, which makes each table row a run
of equal keys. One id can own every token, so runs are summed in two stages: within chunks, then across them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Dropout, Norm, Normed
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend.dropout import hidden_keep
from mlmfast.kernels.triton_backend.language import Block, Pointer, Scalar, load_float, row_tile
from mlmfast.kernels.triton_backend.launch import contiguous, launch, settings
from mlmfast.kernels.triton_backend.layer_norm import (
    UNSPECIALIZED,
    empty_copy,
    empty_state,
    normalize,
    whole_row_constants,
)
from mlmfast.kernels.triton_backend.rows import column_strips, own_strip
from mlmfast.recording.counts import ceil_div


@triton.jit
def _look_up(table: Pointer, ids: Pointer, row: Block, rows: Scalar, mask: Block, WIDTH: tl.constexpr) -> Block:
    if ids is not None:
        row = tl.load(ids + row, mask=row < rows, other=0)
    return load_float(table + row.to(tl.int64)[:, None] * WIDTH + tl.arange(0, mask.shape[1])[None, :], mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def embeddings_kernel(
    words: Pointer,
    types: Pointer,
    positions: Pointer,
    word_ids: Pointer,
    type_ids: Pointer,
    position_ids: Pointer,
    gain: Pointer,
    shift: Pointer,
    output: Pointer,
    output_copy: Pointer,
    normalized: Pointer,
    inverse_deviation: Pointer,
    rows: Scalar,
    eps: Scalar,
    seed: Pointer,
    site: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """output = dropout(norm(word + type + position)) on [rows, WIDTH]. A program holds ROWS rows in fp32.

    The ids come from packing, which has checked them. `output_copy` gets the same values in the products' dtype.
    """
    columns = tl.arange(0, BLOCK)
    row, offsets, mask = row_tile(tl.program_id(0) * ROWS, rows, columns, WIDTH, ROWS)
    total = _look_up(words, word_ids, row, rows, mask, WIDTH)
    if types is not None:
        total += _look_up(types, type_ids, row, rows, mask, WIDTH)
    if positions is not None:
        total += _look_up(positions, position_ids, row, rows, mask, WIDTH)
    result = normalize(
        total, gain, shift, eps, normalized, inverse_deviation, row, rows, offsets, mask, CENTERED, WIDTH
    )
    if seed is not None:
        result *= tl.where(hidden_keep(seed, site, threshold, row, columns), tl.cast(keep_scale, tl.float32), 0.0)
    tl.store(output + offsets, result, mask=mask)
    if output_copy is not None:
        tl.store(output_copy + offsets, result, mask=mask)


@triton.jit(do_not_specialize=["entries", "rows"])
def sum_runs_kernel(
    gradient: Pointer,
    keys: Pointer,
    order: Pointer,
    tables: Pointer,
    carries: Pointer,
    entries: Scalar,
    rows: Scalar,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums the runs in CHUNK sorted entries, for one strip of columns, in fp32.

    A run that starts in the chunk goes to its table row. The rest of an earlier run goes to the chunk's carry.
    """
    chunk, _, columns = own_strip(WIDTH, COLUMNS)
    entry = chunk * CHUNK + tl.arange(0, CHUNK)
    present = entry < entries
    key = tl.load(keys + entry, mask=present, other=-1)
    starts_run = key != tl.load(keys + entry - 1, mask=present & (entry > 0), other=-1)
    source = tl.load(order + entry, mask=present, other=0).to(tl.int32) % rows
    mask = present[:, None] & (columns < WIDTH)[None, :]
    values = tl.load(gradient + source.to(tl.int64)[:, None] * WIDTH + columns[None, :], mask=mask, other=0.0)
    # A product with the matrix of equal keys gives every entry its run's sum.
    same_run = tl.where(key[:, None] == key[None, :], 1.0, 0.0).to(values.dtype)
    sums = tl.dot(same_run, values, input_precision="ieee")
    tl.store(tables + key.to(tl.int64)[:, None] * WIDTH + columns[None, :], sums, mask=mask & starts_run[:, None])
    carry = tl.sum(tl.where(((entry == chunk * CHUNK) & ~starts_run)[:, None], sums, 0.0), 0)
    tl.store(carries + chunk.to(tl.int64) * WIDTH + columns, carry, mask=columns < WIDTH)


@triton.jit
def add_carries_kernel(
    keys: Pointer,
    tables: Pointer,
    carries: Pointer,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The program of the chunk in which a run starts adds the carries of the chunks into which it runs on."""
    chunk, chunks, columns = own_strip(WIDTH, COLUMNS)
    if chunk + 1 == chunks:
        return
    key = tl.load(keys + (chunk + 1) * CHUNK - 1)
    started_earlier = key == tl.load(keys + chunk * CHUNK - 1, mask=chunk > 0, other=-1)
    if started_earlier | (key != tl.load(keys + (chunk + 1) * CHUNK)):
        return
    total = tl.zeros((CHUNK, COLUMNS), tl.float32)
    first = chunk + 1
    while tl.load(keys + first * CHUNK, mask=first < chunks, other=-1) == key:
        later, offsets, mask = row_tile(first, chunks, columns, WIDTH, CHUNK)
        runs_on = tl.load(keys + later * CHUNK, mask=later < chunks, other=-1) == key
        total += load_float(carries + offsets, mask & runs_on[:, None])
        first += CHUNK
    table_row = tables + key.to(tl.int64) * WIDTH + columns
    result = load_float(table_row, columns < WIDTH) + tl.sum(total, 0)
    tl.debug_barrier()  # Several warps may read an element that only one of them writes.
    tl.store(table_row, result, mask=columns < WIDTH)


@opaque
def embeddings(
    tables: list[Tensor],
    *,
    ids: list[Tensor | None],
    norm: Norm,
    dropout: Dropout,
    dtype: torch.dtype,
    save: bool,
    copy_dtype: torch.dtype | None = None,
) -> Normed:
    rows = (tables[0] if ids[0] is None else ids[0]).shape[0]
    output = norm.gain.new_empty((rows, norm.gain.shape[0]), dtype=dtype)
    output_copy = empty_copy(output, copy_dtype)
    state = empty_state(output, copy_dtype) if save else None
    normalized, inverse_deviation = state or (None, None)
    absent: list[Tensor | None] = [None] * (3 - len(tables))  # The kernel treats its three tables alike.
    words, types, positions = map(contiguous, tables + absent)
    word_ids, type_ids, position_ids = map(contiguous, ids + absent)
    constants = whole_row_constants("embeddings", output)
    threshold, keep_scale = dropout_numbers(dropout.rate)
    launch(
        embeddings_kernel,
        ceil_div(rows, constants["ROWS"]),
        words,
        types,
        positions,
        word_ids,
        type_ids,
        position_ids,
        norm.gain.contiguous(),
        contiguous(norm.shift),
        output,
        output_copy,
        normalized,
        inverse_deviation,
        rows,
        norm.eps,
        dropout.seed,
        dropout.site,
        threshold,
        keep_scale,
        CENTERED=norm.centered,
        **constants,
    )
    return Normed(output, state, None, output_copy)


@opaque
def table_gradients(
    gradient: Tensor, *, ids: list[Tensor], sizes: list[int], padding_ids: list[int], onto: Tensor | None
) -> list[Tensor]:
    """The tables are laid one after another, so that one sort and one launch serve them all."""
    rows, width = gradient.shape
    starts = [sum(sizes[:table]) for table in range(len(sizes))]
    keys, order = torch.cat([index + start for index, start in zip(ids, starts, strict=True)]).sort(stable=True)
    constants = settings("table_gradients", gradient.device) | {"WIDTH": int(width)}
    chunks = ceil_div(keys.shape[0], constants["CHUNK"])
    tables = gradient.new_zeros((sum(sizes), width), dtype=torch.float32)
    carries = tables.new_empty((chunks, width))
    programs = chunks * column_strips(constants)
    launch(sum_runs_kernel, programs, gradient, keys, order, tables, carries, keys.shape[0], rows, **constants)
    launch(add_carries_kernel, programs, keys, tables, carries, **constants)
    for start, padding_id in zip(starts, padding_ids, strict=True):
        if padding_id >= 0:
            tables[start + padding_id].zero_()
    first, *others = tables.split_with_sizes(sizes)
    if onto is not None:
        first = onto.add_(first)
    return [first] + [table.clone() for table in others]  # A small view would keep all alive.
