"""The native packing against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlmfast.kernels import native
from mlmfast.kernels.packing import Limits, pack
from mlmfast.reference import packing
from tests.helpers.guards import GuardBands
from tests.helpers.support import DEVICE, integers

LIMITS = Limits(vocab_size=5, type_count=2, position_count=1000, class_count=5)


@pytest.mark.parametrize(
    ("device", "threads"), [pytest.param(DEVICE, 1, marks=pytest.mark.short), (torch.device("cpu"), 5)]
)
@given(st.sampled_from([1, 3, 300, 700]), st.sampled_from([1, 31, 256, 600]), st.floats(0, 1), st.booleans())
def test_matches_the_reference(device, threads, monkeypatch, batch, length, density, read):
    monkeypatch.setattr(native, "_TOKENS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    ids, mask = torch.randint(5, (batch, length), device=device), torch.rand(batch, length, device=device) < density
    labels = torch.where(torch.rand(batch, length, device=device) < 0.2, ids, -100)
    arrays = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    with GuardBands() as bands:
        packed, summary = pack(ids.shape, device, LIMITS, max_length=length, pad_token_id=0, read=read, **arrays)
    bands.assert_untouched()
    expected = packing.pack(ids, mask, labels, 0)
    for name, values in expected.items():
        ours = getattr(packed, name)
        assert torch.equal(ours[: len(values)].long(), values), name
        assert (ours[len(values) :] == (0 if name.startswith("packed_") else -1)).all(), name
    if read:
        padding = ~mask & (ids == 0)
        assert summary[1:] == (
            expected["cu_seqlens"][-1],
            expected["cu_seqlens"].diff().max(),
            expected["cu_selected"][-1],
            expected["cu_selected"].diff().max(),
            padding[:, 0].sum(),
            (padding & (labels != -100)).sum(),
            sum((own.diff() != 1).any() for own in expected["entry_of_row"].tensor_split(expected["cu_seqlens"].cpu())),
            (~mask & (ids != 0)).sum(),
        )


@pytest.mark.short
def test_input_that_is_already_packed_keeps_its_rows_and_loses_its_tail():
    arrays = {"input_ids": integers([[1, 2, 3, 4, 99]]), "labels": integers([[-100, 2, -100, 1, 99]])}
    packed, _ = pack(
        (1, 5), DEVICE, LIMITS, max_length=3, cu_seqlens=integers([0, 1, 1, 4]), max_labels=3, read=False, **arrays
    )
    assert packed.row_of_entry.tolist() == [0, 1, 2, 3, -1]
    assert packed.packed_ids.tolist() == [1, 2, 3, 4, 0]
    assert packed.packed_positions.tolist() == [0, 0, 1, 2, 0]
    assert packed.cu_selected.tolist() == [0, 0, 0, 2]
    assert packed.selected_labels.tolist() == [2, 1, -1]


def test_the_wrapper_lets_no_wrong_address_cross():
    with pytest.raises(TypeError, match=r"input_ids is torch\.float32"):
        pack((1, 2), DEVICE, LIMITS, max_length=2, input_ids=torch.ones(1, 2, device=DEVICE), read=True)
    with pytest.raises(ValueError, match=r"must have the shape \[1, 3\]"):
        pack((1, 3), DEVICE, LIMITS, max_length=3, input_ids=integers([[1, 2]]), read=True)


@pytest.mark.short
def test_spare_rows_and_slots_have_no_counterpart():
    arrays = {"input_ids": integers([[3, 0]]), "attention_mask": integers([[1, 0]]), "labels": integers([[2, -100]])}
    packed = pack((1, 2), DEVICE, LIMITS, max_length=2, pad_token_id=0, read=True, **arrays)[0].with_spares(2, 2)
    assert packed.cu_seqlens.tolist() == [0, 1]
    for name in ("entry_of_row", "slot_of_row", "row_of_slot", "selected_labels"):
        assert getattr(packed, name).tolist()[1:] == [-1]
    for name in ("packed_ids", "packed_types", "packed_positions"):
        assert getattr(packed, name).tolist()[1:] == [0]
