"""On an accelerator the torch backend's attention pads. Its memory must follow the real tokens all the same.

Memory is counted in bytes, as the most that all live tensors hold at one time.
"""

import weakref
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlmfast.kernels import torch_backend
from mlmfast.kernels.interface import Distances, Dropout, Heads, Sequences
from mlmfast.kernels.torch_backend import length_groups, packed_attention
from tests.helpers.support import DEVICE, assert_same_output, integers, ragged_batch, tiny_stock, with_ours

HEADS, HEAD_DIM = 2, 16


class PeakBytes(TorchDispatchMode):
    """Of the given tensors, and of all that ops return while it is on."""

    def __init__(self, *given):
        super().__init__()
        self.peak, self._live = 0, {}
        self._note(given)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self._note(result)
        return result

    def _note(self, results):
        for storage in (own.untyped_storage() for own in tree_leaves(results) if isinstance(own, torch.Tensor)):
            if id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.peak = max(self.peak, sum(self._live.values()))


class Mix(NamedTuple):
    counts: dict[tuple[int, int], int]  # of the sequences with so many queries and keys
    window: int | None = None
    terms: tuple[str, ...] = ()
    rate: float = 0.0


def whole(counts):
    return {(length, length): count for length, count in counts.items()}


def peaks(mix, pads, monkeypatch):
    """Of the forward pass and of the backward pass, with their arguments and results."""
    monkeypatch.setattr(packed_attention, "pads", lambda heads: pads)
    queries, keys = zip(*Counter(mix.counts).elements(), strict=True)
    cu_q, cu_k = (integers([0, *accumulate(lengths)]) for lengths in (queries, keys))
    heads = Heads(*(torch.randn(sum(own), HEADS, HEAD_DIM, device=DEVICE) for own in (queries, keys, keys)))
    places = 2 * max(keys)
    shapes = {"bias": (HEADS, places), "keys": (places, HEADS, HEAD_DIM), "queries": (places, HEADS, HEAD_DIM)}
    options = {
        "sequences": Sequences(cu_q, cu_k, None, max(queries), max(keys), mix.window),
        "scale": 0.25,
        "distances": Distances(**{term: torch.randn(shapes[term], device=DEVICE) for term in mix.terms}),
        "dropout": Dropout(torch.tensor([7]), 0, mix.rate) if mix.rate else Dropout(),
    }
    with PeakBytes(heads, options) as forward:
        attended = torch_backend.attention(heads, **options)
    grad_output = torch.ones_like(attended.output)
    with PeakBytes(heads, options, attended, grad_output) as backward:
        torch_backend.attention_backward(grad_output, heads=heads, attended=attended, products=3, **options)
    return forward.peak, backward.peak


def shares_of_the_real_tokens(mix, monkeypatch):
    """The real tokens' memory is that of the same call where nothing is padded, with each length as one batch."""
    alone = [peaks(mix._replace(counts={shape: count}), False, monkeypatch) for shape, count in mix.counts.items()]
    real = map(sum, zip(*alone, strict=True))
    return [padded / own for padded, own in zip(peaks(mix, True, monkeypatch), real, strict=True)]


ONE_LONG = whole({512: 1, 12: 4095})
GEOMETRIC = whole({2**power: 2 ** (8 - power) for power in range(9)})
JUST_OVER_HALF = whole({64: 1, 33: 60})  # The worst for classes by powers of two.
MIXES = {
    "one long text": Mix(ONE_LONG),
    "one long text, bias": Mix(ONE_LONG, terms=("bias",)),
    "geometric": Mix(GEOMETRIC),
    "geometric, dropout": Mix(GEOMETRIC, rate=0.1),
    "geometric, tables": Mix(GEOMETRIC, terms=("keys", "queries")),
    "just over half": Mix(JUST_OVER_HALF),
    "just over half, bias and dropout": Mix(JUST_OVER_HALF, terms=("bias",), rate=0.1),
    "just over half, tables": Mix(JUST_OVER_HALF, terms=("keys", "queries")),
    "short texts under long tables": Mix(whole({128: 1, 8: 1000}), terms=("keys", "queries")),
    "few queries": Mix({(1, 512): 1, (1, 12): 500, (0, 300): 2}),
    "few queries or few keys": Mix({(2, 256): 8, (256, 2): 8, (3, 3): 100}, rate=0.1),
    "window": Mix(whole({2048: 1, 12: 100}), window=16),
    "window, dropout": Mix(whole({1024: 1, 70: 9}), window=16, rate=0.1),
}


@pytest.mark.host
@pytest.mark.parametrize("name", MIXES)
def test_memory_is_within_three_times_that_of_the_real_tokens(name, monkeypatch):
    assert max(shares_of_the_real_tokens(MIXES[name], monkeypatch)) <= 3


@pytest.mark.parametrize(
    ("lengths", "most_calls"),
    [([512] + [12] * 4095, 2), (list(range(1, 513)), 4), (list(range(20, 40)), 2), ([128] * 64, 1)],
    ids=["one long text", "every length", "sentences", "one length"],
)
def test_a_batch_takes_few_calls(lengths, most_calls):
    boundaries = integers([0, *accumulate(lengths)])
    groups = length_groups.groups_of(Sequences(boundaries, boundaries, None, 512, 512), whole_sequences=False)
    assert 1 <= len(groups) <= most_calls
    assert sum(group.size.pieces for group in groups) == len(lengths)


def test_lengths_are_read_once_for_all_layers_and_both_passes(monkeypatch):
    """The last layer has only the labelled rows as queries, and their boundaries are a second read."""
    monkeypatch.setenv("MLMFAST_BACKEND", "torch")
    monkeypatch.setattr(packed_attention, "pads", lambda heads: True)
    reads, lengths = [], length_groups._Lengths
    monkeypatch.setattr(length_groups, "_Lengths", lambda *values: reads.append(values) or lengths(*values))
    _, ours = with_ours(tiny_stock(transformers.BertForMaskedLM, num_hidden_layers=4))
    ours(**ragged_batch())  # A first call may run the probe, which reads lengths of its own.
    reads.clear()
    kept = len(length_groups._readings)
    ours(**ragged_batch()).loss.backward()
    assert len(reads) == 2
    assert len(length_groups._readings) <= kept


def test_boundaries_that_meet_other_keys_are_read_again():
    queries = integers([0, 4])
    for cu_k, used, keys in [([0, 9], None, 9), ([0, 5], None, 5), ([0, 5], [3], 3)]:
        sequences = Sequences(queries, integers(cu_k), used and integers(used), 4, 9)
        assert [group.size for group in length_groups.groups_of(sequences, whole_sequences=False)] == [(1, 4, keys)]


@pytest.mark.gpu
def test_a_cuda_graph_of_it_is_replayed_on_other_lengths():
    heads, boundaries = Heads(*torch.randn(3, 24, HEADS, HEAD_DIM, device=DEVICE)), integers([0, 20, 22, 24])

    def attend(cu_seqlens):
        sequences = Sequences(cu_seqlens, cu_seqlens, None, 20, 20)
        options = {"sequences": sequences, "scale": 0.25, "distances": Distances(), "dropout": Dropout()}
        return torch_backend.attention(heads, **options).output

    attend(boundaries)
    graph, others = torch.cuda.CUDAGraph(), integers([0, 3, 15, 23])
    with torch.cuda.graph(graph):
        output = attend(boundaries)
    boundaries.copy_(others)
    graph.replay()
    assert_same_output(output, attend(others))
