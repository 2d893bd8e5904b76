"""Drawn calls of every head of every family. Whichever path serves one, every value that it returns is stock's."""

import inspect
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.heads import KINDS, labelled
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    assert_same_gradients,
    assert_same_output,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)

# Absolute positions, rotary ones under a window, a bias for each distance, and vectors for each.
ONE_OF_EACH_POSITION = ("Bert", "ModernBert", "MPNet", "DebertaV2")
READ_DISTANCES = ("ModernBert", "MPNet", "DebertaV2")
LABELS = ("labels", "start_positions", "end_positions", "next_sentence_label", "sentence_order_label")
OPTIONS = ["no types", "positions", "embeds", "tuple", "states", "positional", "eval"]

calls = st.fixed_dictionaries(
    {
        "head": st.integers(0, 167),
        "lengths": st.lists(st.integers(1, 24), min_size=4, max_size=4).map(lambda own: sorted(own, reverse=True)),
        "masking": st.sampled_from(["right", "left", "holes", "fillers", "absent"]),
        "labels": st.sampled_from(["at tokens", "at padding too", "absent"]),
        "mask_dtype": st.sampled_from([torch.int64, torch.int32, torch.float32]),
        "options": st.sets(st.sampled_from(OPTIONS)),
    }
)


def drawn_batch(stock, lengths, masking, labels, options):
    batch = ragged_batch([lengths[0]] * 4 if masking == "absent" else lengths, left=masking == "left")
    mask = batch["attention_mask"]
    if masking == "holes":
        mask[:, 2::5] = 0
        batch["labels"][:, 2::5] = -100
    if masking == "fillers":
        batch["input_ids"][(mask == 0) & (mask.roll(1, 1) == 1)] = 2
    if labels == "at padding too":
        batch["labels"][mask == 0] = 3
    batch["labels"][0, 0] = 5
    if "positions" in options and "DistilBertForMultiple" not in type(stock).__name__:  # It takes none for choices.
        batch["position_ids"] = torch.arange(7, 7 + lengths[0], device=DEVICE).repeat(4, 1)
    if "embeds" in options and stock.config.model_type != "esmc":  # It takes only ids.
        width = stock.get_input_embeddings().embedding_dim
        batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, width, device=DEVICE, dtype=stock.dtype)
    return without(batch, "token_type_ids") if "no types" in options else batch


def compare(family, dtype, recwarn, head, lengths, masking, labels, mask_dtype, options):
    heads = [kind for kind in KINDS if KINDS[kind][0] == family]
    kind = heads[head % len(heads)]
    stock, ours = with_ours(tiny_stock(kind).to(dtype).train("eval" not in options))
    batch = drawn_batch(stock, lengths, masking, labels, options)
    mask, call = batch["attention_mask"].bool(), labelled(kind, batch)
    call = without(call, *LABELS) if labels == "absent" else call
    call["attention_mask"] = None if masking == "absent" else call["attention_mask"].to(mask_dtype)
    call |= {"output_hidden_states": "states" in options, "return_dict": "tuple" not in options}
    names = list(inspect.signature(stock.forward).parameters)[:4] if "positional" in options else []
    token_labels = call.get("labels", mask[:0])
    is_told_to_ignore = token_labels.shape == mask.shape and (token_labels[~mask] == -100).all()

    def tensors(model):
        output = model(*map(call.get, names), **without(call, *names))
        parts = output if "tuple" in options else output.to_tuple()
        flat = [own for part in parts if part is not None for own in (part if isinstance(part, tuple) else [part])]
        if is_told_to_ignore and "states" not in options:
            flat = [own[mask] if own.ndim == 3 else own for own in flat]
        sum(own.sin().mean() for own in flat).backward()
        return flat, [part is None for part in parts]

    recwarn.clear()
    (found, our_gaps), (expected, gaps) = tensors(ours), tensors(stock)
    for own, wanted in zip(found, expected, strict=True):
        assert_same_output(own, wanted)
    assert our_gaps == gaps
    assert_same_gradients(ours, stock)
    for message in (str(own.message) for own in recwarn if "mlmfast" in str(own.message)):
        assert family in READ_DISTANCES and masking != "right" and re.search("masked position comes before", message)


@pytest.mark.host
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40)
@given(call=calls, backend_name=st.sampled_from(["usual", "usual", "torch", "float64"]))
def test_every_family(monkeypatch, recwarn, family, call, backend_name):
    monkeypatch.setenv("MLMFAST_BACKEND", "" if backend_name == "usual" else "torch")
    compare(family, torch.float64 if backend_name == "float64" else torch.float32, recwarn, **call)


@pytest.mark.gpu
@pytest.mark.short
@pytest.mark.parametrize("family", ONE_OF_EACH_POSITION)
@settings(max_examples=8)
@given(call=calls)
def test_each_kind_of_position_on_a_card(recwarn, launched, family, call):
    compare(family, torch.float32, recwarn, **call | {"masking": "right"})
    assert launched["attention_forward"]
    compare(family, torch.float32, recwarn, **call)
