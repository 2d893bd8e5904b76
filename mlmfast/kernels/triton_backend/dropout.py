"""Dropout masks as pure functions of a seed and a position, so the backward pass needs no saved mask.

A 64-bit seed in device memory, the *site* (which dropout of the model) and a *stream* (which sequence and
head) make a key. A key and a counter make a random 32-bit word.

Attention cannot afford a hash per element. Each query and each key gets a random odd word instead, and an
element survives if the product of the two, modulo 2^32, reaches a threshold: one multiplication, the same in
a transposed tile. Multiplying by an odd word permutes the odd words, so any two elements are independent.

A position's word is itself a product, of one factor for each field of its bits: 0 to 4, 5, 6, and the rest.
In an aligned tile of 32, 64 or 128 positions it therefore splits into a vector that is the same for every
tile, and one scalar. A loop over tiles keeps the vector in registers and hashes only the scalar.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from mlmfast.kernels.triton_backend.language import Block, Pointer, Scalar

Key: TypeAlias = tl.tuple  # of two words
QUERIES, KEYS = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _mix(word: Block) -> Block:
    """A bijection in which each input bit flips each output bit half of the time (Wellons's lowbias32)."""
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x846CA68B
    return word ^ (word >> 16)


@triton.jit
def make_key(seed_pointer: Pointer, site: Scalar, stream: Scalar) -> Key:
    seed = tl.load(seed_pointer)
    high = (seed >> 32).to(tl.uint32)
    low = seed.to(tl.uint32) ^ _mix(high + tl.cast(site, tl.uint32))
    high = high ^ _mix(low + tl.cast(stream, tl.uint32))
    return low ^ _mix(high + 1), high | 1


@triton.jit
def _word(key: Key, counter: Block) -> Block:
    return _mix(key[0] + key[1] * tl.cast(counter, tl.uint32))


@triton.jit
def _survives(words: Block, threshold: Scalar) -> Block:
    return words.to(tl.int32, bitcast=True) >= threshold


@triton.jit
def hidden_keep(seed_pointer: Pointer, site: Scalar, threshold: Scalar, rows: Block, columns: Block) -> Block:
    """[rows, columns]. These kernels wait for memory, so each element can have a hash of its own."""
    key = make_key(seed_pointer, site, 0)
    start, stride = _word(key, 2 * rows), _word(key, 2 * rows + 1) | 1
    return _survives(_mix(start[:, None] + stride[:, None] * columns.to(tl.uint32)[None, :]), threshold)


@triton.jit
def _middle_factors(key: Key, AXIS: tl.constexpr, words: Block, positions: Block) -> Block:
    words = tl.where((positions & 32) != 0, words * (_word(key, 2 + AXIS) | 1), words)
    return tl.where((positions & 64) != 0, words * (_word(key, 4 + AXIS) | 1), words)


@triton.jit
def offset_words(key: Key, AXIS: tl.constexpr, start: Scalar, BLOCK: tl.constexpr) -> Block:
    """The part of a tile's words that is the same for every tile of 32 or more. Tiles of 16 have two in turn."""
    tl.static_assert(BLOCK >= 16 and BLOCK <= 128)
    offsets = tl.arange(0, BLOCK)
    if BLOCK == 16:
        offsets += start & 16
    return _middle_factors(key, AXIS, _word(key, 8 * (offsets & 31) + AXIS) | 1, offsets)


@triton.jit
def start_word(key: Key, AXIS: tl.constexpr, start: Scalar) -> Scalar:
    """The part of a tile's words that depends on where the tile starts."""
    start = tl.cast(start, tl.int32)
    return _middle_factors(key, AXIS, _word(key, 8 * (start >> 7) + 6 + AXIS) | 1, start)


@triton.jit
def drop(values: Block, row_words: Block, column_words: Block, tile_word: Scalar, threshold: Scalar) -> Block:
    """Zeroes the dropped elements of a tile, in three instructions each: multiply, compare, select."""
    # A zero that the compiler cannot see through. Without it, LLVM keeps all of row * column in registers across
    # the loop, and moves the select behind the conversion to 16 bits, where it takes twice the instructions.
    zero = (threshold & 1).to(tl.uint32)
    words = (row_words * tile_word + zero)[:, None] * column_words[None, :]
    return tl.where(_survives(words, threshold), values, zero.to(tl.float32))
