"""What is particular to RoBERTa, DistilBERT and ModernBERT, at a tiny size."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from torch import nn
from transformers import (
    DistilBertForMaskedLM,
    ModernBertForMaskedLM,
    ModernBertForMultipleChoice,
    ModernBertForSequenceClassification,
    ModernBertModel,
    RobertaForMaskedLM,
)

from tests.helpers.heads import labelled
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    assert_within_tolerance,
    fast_path_only,
    integers,
    loss_after_backward,
    noted_dropouts,
    packed_form,
    ragged_batch,
    shares_in_low_precision,
    tiny_stock,
    too_large_to_emulate,
    with_ours,
    without,
)

MODERN_DROPOUT = {"embedding_dropout": 0.1, "attention_dropout": 0.2, "mlp_dropout": 0.3}


@pytest.mark.parametrize("how", ["from 0", "from 0 without boundaries", "from 4", "from 4 without boundaries", "none"])
def test_packed_roberta_restarts_after_the_padding_id(how):
    (stock, ours), batch = with_ours(tiny_stock(RobertaForMaskedLM, pad_token_id=3)), ragged_batch()
    batch["input_ids"] = batch["input_ids"].clamp(min=4).masked_fill(batch["attention_mask"] == 0, 3)
    packed = packed_form(batch)
    packed["position_ids"] += 4 * ("4" in how)
    absent = ["position_ids"] if how == "none" else ["cu_seq_lens_q", "max_length_q"] if "without" in how else []
    assert_same_step(stock, ours, batch, without(packed, *absent))


def test_roberta_does_not_count_an_unmasked_padding_id():
    batch = ragged_batch((300, 290))
    batch["input_ids"][:, 3::7] = 0
    assert_same_step(*with_ours(tiny_stock(RobertaForMaskedLM, max_position_embeddings=300)), batch)


def test_robertas_limits():
    ours = with_ours(tiny_stock(RobertaForMaskedLM, pad_token_id=1, max_position_embeddings=514, type_vocab_size=1))[1]
    ids = integers([[5] * 512 + [1], [5] * 513])
    assert ours(ids[:1], ids[:1] != 1).logits.isfinite().all()
    with pytest.raises(ValueError, match="sequence 1 has 513 tokens, but the model's limit is 512"):
        ours(ids, ids != 1)
    with pytest.raises(ValueError, match="the input has 513 tokens, but the model's limit is 512"):
        ours(inputs_embeds=torch.zeros(1, 513, 48, device=DEVICE))
    with pytest.raises(ValueError, match=r"position_ids\[0, 512\] is 512, outside 0 to 511"):
        ours(**packed_form({"input_ids": ids[1:], "attention_mask": ids[1:], "labels": ids[1:]}))
    with pytest.raises(ValueError, match=r"token_type_ids\[0, 1\] is 1, outside 0 to 0"):
        ours(ids[:1, :2], token_type_ids=integers([[0, 1]]))


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 2},  # The last layer then has a window.
        {"num_hidden_layers": 1},
        {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True, "num_hidden_layers": 2},
        {"hidden_activation": "silu", "decoder_bias": False},
        {"hidden_activation": "gelu_new", "local_attention": 64},
        {"sparse_prediction": True},
    ],
    ids=str,
)
def test_modernberts_options(backend, changes):
    (stock, ours), batch = with_ours(tiny_stock(ModernBertForMaskedLM, **changes)), ragged_batch()
    assert_same_step(stock, ours, batch)
    with torch.no_grad():
        real = slice(None) if "sparse_prediction" in changes else batch["attention_mask"].bool()
        assert_same_output(*(model.eval()(**batch).logits[real] for model in (ours, stock)))


def test_modernbert_with_a_short_text_in_a_long_batch_past_its_configs_length(backend):
    batch = ragged_batch((200, 2))
    assert_same_step(*with_ours(tiny_stock(ModernBertForMaskedLM, num_hidden_layers=2)), batch)


@too_large_to_emulate
def test_modernbert_at_its_full_length_and_window():
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 2, "local_attention": 128}
    stock, ours = with_ours(tiny_stock(ModernBertForMaskedLM, max_position_embeddings=8192, **sizes))
    assert_same_step(stock, ours, ragged_batch((8192,)))


def test_modernbert_with_a_hole_in_its_mask():
    batch = ragged_batch()
    batch["attention_mask"][0, 4:7] = 0
    stock, ours = with_ours(tiny_stock(ModernBertForMaskedLM))
    with pytest.warns(UserWarning, match="a masked position comes before a token"):
        assert torch.equal(ours(**batch).logits, stock(**batch).logits)
    assert_same_step(*with_ours(tiny_stock(ModernBertForMaskedLM, global_attn_every_n_layers=1)), batch)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernberts_pooling(pooling):
    kind = ModernBertForMultipleChoice
    assert_same_step(*with_ours(tiny_stock(kind, classifier_pooling=pooling)), labelled(kind, ragged_batch(left=True)))
    kind = ModernBertForSequenceClassification
    (stock, ours), batch = with_ours(tiny_stock(kind, classifier_pooling=pooling)), labelled(kind, ragged_batch())
    packed = without(packed_form(batch, ["labels"]), "position_ids", "token_type_ids")
    packed["input_ids"] = nn.functional.pad(packed["input_ids"], (0, 3), value=7)
    assert_same_step(stock, ours, batch, packed)


def test_modernberts_last_hidden_state_is_the_normalised_one(backend):
    batch = without(ragged_batch(), "labels")
    expected, output = (model(**batch, output_hidden_states=True) for model in with_ours(tiny_stock(ModernBertModel)))
    for state, wanted in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert_same_output(state, wanted)


@pytest.mark.parametrize(("autocast", "dtype"), [(True, torch.bfloat16), (False, torch.float16)], ids=str)
def test_modernbert_in_low_precision_errs_like_stock(backend, autocast, dtype):
    stock, ours = with_ours(tiny_stock(ModernBertForMaskedLM).to(torch.float32 if autocast else dtype))
    assert_within_tolerance(shares_in_low_precision(stock, ours, ragged_batch(), dtype if autocast else None))


def test_the_fused_pre_norm_layer_drops_what_its_separate_kernels_drop(triton_backend, launched):
    class Linear(nn.Linear):
        pass

    fused = with_ours(tiny_stock(ModernBertForMaskedLM, **MODERN_DROPOUT))[1]
    separate, batch, losses = copy.deepcopy(fused), ragged_batch((12, 5)), []
    for layer in separate.model.layers:
        layer.mlp.Wo.__class__ = Linear
    fused.gradient_checkpointing_enable()
    for model in (fused, separate):
        torch.manual_seed(1)
        with fast_path_only():
            losses.append(loss_after_backward(model, batch))
    assert_same_output(*losses)
    assert_same_gradients(fused, separate)
    assert launched["gated_activation"] == 3 * 3 and launched["rotary"] == 5 * 3


@pytest.mark.parametrize(
    ("kind", "changes", "rates"),
    [
        (DistilBertForMaskedLM, {"dropout": 0.1, "attention_dropout": 0.2}, [0.1] + [0.2, 0, 0.1] * 2),
        (ModernBertForMaskedLM, MODERN_DROPOUT, [0.1] + [0.2, 0.2, 0.3] * 3),
    ],
)
def test_each_dropout_has_stocks_rate(monkeypatch, kind, changes, rates):
    seen = noted_dropouts(monkeypatch)
    with_ours(tiny_stock(kind, **changes))[1](**ragged_batch())
    assert seen == list(enumerate(rates))


@pytest.mark.parametrize("frozen", ["embeddings", "norm", "Wqkv"])
def test_frozen_parts_of_modernbert(backend, frozen):
    stock = tiny_stock(ModernBertForMaskedLM, num_hidden_layers=2)
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_same_step(*with_ours(stock), ragged_batch())


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (DistilBertForMaskedLM, "mlm_loss_fct", nn.CrossEntropyLoss(label_smoothing=0.1)),
        (ModernBertForMaskedLM, "loss_function", lambda logits, *args, **kwargs: logits.sum()),
    ],
)
def test_a_loss_of_the_users_own_is_kept(kind, name, value):
    (stock, ours), batch = with_ours(tiny_stock(kind)), ragged_batch()
    for model in (stock, ours):
        setattr(model, name, value)
    with pytest.warns(UserWarning, match=name):
        assert torch.equal(ours(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_pickles(family, launched):
    stock, ours = with_ours(tiny_stock(getattr(transformers, f"{family}ForMaskedLM")))
    stored = pickle.dumps(ours, protocol=0)
    assert set(re.findall(rb"mlmfast[\w.]*\n\w+", stored)) == {b"mlmfast.models.swap\nempty_instance"}  # as released
    assert_same_step(stock, pickle.loads(stored), ragged_batch())
    assert launched["pack"] == 1


@pytest.mark.parametrize("length", [4, 5, 6, 7])
def test_a_batch_whose_longest_text_just_fits_the_window_or_just_does_not(length):
    """Here a token sees 4 to either side, so 6 tokens are the first that the window cuts."""
    assert_same_step(*with_ours(tiny_stock(ModernBertForMaskedLM)), ragged_batch((length, 3)))


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        (ModernBertForMaskedLM, {"rope_type": "dynamic"}),
        (ModernBertForMaskedLM, {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}),
        (transformers.NomicBertForMaskedLM, {"rope_type": "dynamic"}),
    ],
)
def test_rotary_frequencies_follow_the_padded_length_as_in_stock(kind, scaling):
    rope = scaling | {"factor": 4.0, "rope_theta": 100.0}
    if kind is ModernBertForMaskedLM:
        rope = {name: dict(rope) for name in ("full_attention", "sliding_attention")}
    stock, ours = with_ours(tiny_stock(kind, max_position_embeddings=16, rope_parameters=rope))
    batch = {name: own[1:] for name, own in ragged_batch((40, 12, 9)).items()}  # Only padding passes the limit.
    with pytest.warns(UserWarning, match="frequencies depend on the padded length"):
        assert torch.equal(ours(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_modernbert_with_a_choice_that_is_all_padding(pooling, recwarn):
    kind = ModernBertForMultipleChoice
    stock, ours = with_ours(tiny_stock(kind, classifier_pooling=pooling))
    batch = without(labelled(kind, ragged_batch((9, 0, 4, 6))), "labels")
    torch.testing.assert_close(ours(**batch).logits, stock(**batch).logits, equal_nan=True)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kind", "keys"), [(transformers.BertModel, 0), (ModernBertModel, 0), (ModernBertModel, 3)])
def test_fillers_with_no_key_in_reach(kind, keys, attention, recwarn):
    stock, ours = with_ours(tiny_stock(kind, attn_implementation=attention))
    batch = without(ragged_batch((12, 12)), "labels")
    batch["attention_mask"][1, keys:] = 0
    assert_same_output(ours(**batch).last_hidden_state, stock(**batch).last_hidden_state)
    assert any("no key within its reach" in str(own.message) for own in recwarn) == (attention == "eager")
