"""The edges of planning a call: which path it takes, whether it waits, and what it refuses."""

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mlmfast.kernels import native
from mlmfast.models.compat.arguments import request_of
from mlmfast.models.engine import planning
from tests.helpers.heads import labelled
from tests.helpers.patches import assert_stocks_step_with_one_warning, halved
from tests.helpers.support import (
    DEVICE,
    VOCAB,
    assert_same_output,
    assert_same_step,
    fast_path_only,
    integers,
    loss_after_backward,
    packed_form,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)


@pytest.mark.parametrize(
    ("given", "waits"),
    [
        ("", True),
        ("max_labels", False),
        ("boundaries", False),
        ("labels", True),
        ("labels boundaries", True),
        ("labels max_labels", False),
        ("labels max_labels boundaries", False),
        ("labels max_labels mask", True),
    ],
)
def test_a_call_waits_for_the_device_only_where_shapes_do_not_give_its_sizes(given, waits):
    base, ids, names = with_ours(tiny_stock())[1].bert, integers([[5, 6, 7]], torch.int64), given.split()
    call = {"input_ids": ids, "attention_mask": ids if "mask" in names else None}
    call |= {"cu_seq_lens_q": integers([0, 1, 3]), "max_length_q": 2} if "boundaries" in names else {}
    reads = planning.Reads(ids if "labels" in names else None, VOCAB, 3 if "max_labels" in names else None)
    assert (planning.prepare(base, request_of(base, call), reads).summary is not None) == waits


@pytest.mark.parametrize(("bound", "expected"), [(None, 2), (40, 40)])
def test_a_device_that_packs_on_the_host_learns_the_longest_length(bound, expected, monkeypatch):
    monkeypatch.setattr(native, "asserts_on", lambda device: False)
    assert planning._packs_on_a_copy("mps") and not planning._packs_on_a_copy("cpu")
    monkeypatch.setattr(planning, "_packs_on_a_copy", lambda device: True)
    base = with_ours(tiny_stock())[1].bert
    call = {"input_ids": integers([[5] * 50]), "cu_seq_lens_q": integers([0, 1, 3]), "max_length_q": bound}
    assert planning.prepare(base, request_of(base, call)).longest == expected


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a card asserts, which ends the process's use of it")
def test_a_call_that_does_not_wait_still_refuses_a_bad_id():
    packed = packed_form(ragged_batch()) | {"max_labels": 37}
    packed["input_ids"][0, 3] = VOCAB
    with pytest.raises(ValueError, match=r"input_ids\[0, 3\] is 97"):
        with_ours(tiny_stock())[1](**packed)


def test_the_longest_input_and_the_widest_heads_take_the_packed_path():
    stock, ours = with_ours(tiny_stock(hidden_size=128, num_attention_heads=1))
    assert_same_step(stock, ours, ragged_batch((64, 3)))


def test_limits_come_from_the_tables_and_not_from_a_stale_config():
    stock, batch = tiny_stock(), ragged_batch()
    stock.bert.embeddings.word_embeddings.num_embeddings = 3
    stock.bert.embeddings.position_embeddings.weight = nn.Parameter(torch.randn(10, 48, device=DEVICE))
    with pytest.raises(ValueError, match="the input has 19 tokens, but the model's limit is 10"):
        with_ours(stock)[1](**batch)
    assert_same_step(*with_ours(stock), ragged_batch((10, 4)))


def test_inputs_embeds_have_the_tables_width_which_may_not_be_the_layers():
    batch = without(ragged_batch(), "input_ids") | {"inputs_embeds": torch.randn(4, 19, 32, device=DEVICE)}
    assert_same_step(*with_ours(tiny_stock(transformers.ElectraForMaskedLM)), batch)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int8, torch.int32])
def test_a_mask_of_any_dtype(dtype):
    batch = ragged_batch()
    assert_same_step(*with_ours(tiny_stock()), batch, batch | {"attention_mask": batch["attention_mask"].to(dtype)})


def test_without_a_padding_id_every_masked_token_gets_stocks_state():
    stock, ours = with_ours(tiny_stock(transformers.BertModel, pad_token_id=None))
    ids, mask = integers([[5, 6, 0, 1, 2]]), integers([[1, 1, 0, 0, 0]])
    assert_same_output(ours(ids, mask).last_hidden_state, stock(ids, mask).last_hidden_state)


@pytest.mark.parametrize(("lengths", "is_packed"), [((9, 4, 4, 6), True), ((4, 9, 4, 6), True), ((0, 9, 4, 6), False)])
def test_choices_padded_on_the_left(lengths, is_packed, recwarn):
    kind = transformers.ModernBertForMultipleChoice
    stock, ours = with_ours(tiny_stock(kind, classifier_pooling="cls"))
    batch = labelled(kind, ragged_batch(lengths, left=True))
    assert_same_output(ours(**batch).logits, stock(**batch).logits)
    assert any("a masked position comes before" in str(own.message) for own in recwarn) != is_packed


@pytest.mark.parametrize(("keys", "fillers", "is_packed"), [(3, 4, True), (3, 5, False), (0, 1, False)])
def test_the_last_filler_that_a_window_joins_to_a_key(keys, fillers, is_packed, recwarn):
    stock, ours = with_ours(tiny_stock(transformers.ModernBertModel, attn_implementation="eager"))
    ids, mask = integers([[5] * (keys + fillers)]), integers([[1] * keys + [0] * fillers])
    assert_same_output(ours(ids, mask).last_hidden_state, stock(ids, mask).last_hidden_state)
    assert any("no key within its reach" in str(own.message) for own in recwarn) != is_packed


@pytest.mark.parametrize(("kind", "weights"), [("Bert", torch.float32), ("ModernBert", torch.bfloat16)])
def test_under_autocast_the_stream_starts_in_fp32(kind, weights, triton_backend):
    from mlmfast.models.engine.embeddings import embed

    base = with_ours(tiny_stock(getattr(transformers, f"{kind}Model")).to(weights))[1]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        stream = embed(base, planning.prepare(base, request_of(base, {"input_ids": integers([[5, 6]])})))
    assert stream.values.dtype == torch.float32


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_model_that_asks_for_flash_attention_takes_the_packed_path(version):
    stock, ours = with_ours(tiny_stock())
    ours.config._attn_implementation_internal = f"flash_attention_{version}"
    assert_same_step(stock, ours, ragged_batch())


@pytest.mark.parametrize("where", ["call", "config"])
def test_is_causal_runs_stocks_code(where):
    stock, batch = tiny_stock(**{"is_causal": True} if where == "config" else {}), ragged_batch()
    batch |= {"is_causal": True} if where == "call" else {}
    assert_stocks_step_with_one_warning(*with_ours(stock), batch, "is_causal is set")


@pytest.mark.parametrize("path", ["bert.encoder.layer.0.output.dense", "cls.predictions.transform.dense"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_each_kind_of_hook_fires_with_stocks_shapes(kind, path):
    ours, shapes = with_ours(tiny_stock())[1], []
    register = getattr(ours.get_submodule(path), f"register_{kind}_hook")
    register(lambda module, tensors, *more: shapes.append(tensors[0].shape[:2]))
    with pytest.warns(UserWarning, match="expects padded tensors"):
        loss_after_backward(ours, ragged_batch())
    assert shapes == [(4, 19)]


@pytest.mark.parametrize("path", ["bert.embeddings", "bert.encoder.layer.1", "cls.predictions.transform"])
def test_a_forward_that_is_set_on_a_module_whose_own_is_skipped(path):
    stock, ours = with_ours(tiny_stock())
    for module in (stock.get_submodule(path), ours.get_submodule(path)):
        module.forward = halved(module.forward)
    assert_stocks_step_with_one_warning(stock, ours, ragged_batch(), "replaced")


def test_a_forward_that_is_set_on_a_linear_module_is_called():
    stock, ours = with_ours(tiny_stock())
    for model in (stock, ours):
        dense = model.bert.encoder.layer[0].output.dense
        dense.forward = halved(dense.forward)
    assert_same_step(stock, ours, ragged_batch())


def test_a_weight_of_a_tensor_subclass_is_left_to_its_module():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            return 2 * result if function is nn.functional.linear else result

    stock, ours = with_ours(tiny_stock().eval())
    for model in (stock, ours):
        dense = model.bert.encoder.layer[0].output.dense
        dense._parameters["weight"] = dense.weight.detach().as_subclass(Doubling)
    batch = ragged_batch()
    with fast_path_only():
        assert_same_output(ours(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize("changes", [False, True])
def test_a_subclass_of_our_layer_as_fsdp_makes_one(changes):
    stock, ours = with_ours(tiny_stock())
    for layer in (stock.bert.encoder.layer[0], ours.bert.encoder.layer[0]):
        members = {"forward": halved(type(layer).forward)} if changes else {}
        layer.__class__ = type("Sharded", (type(layer),), members)
    if changes:
        assert_stocks_step_with_one_warning(stock, ours, ragged_batch(), "a layer is replaced or wrapped")
    else:
        assert_same_step(stock, ours, ragged_batch())


def test_a_layer_in_torchs_checkpoint_wrapper_takes_the_packed_path():
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    ours.bert.encoder.layer[0] = checkpoint_wrapper(ours.bert.encoder.layer[0])
    with fast_path_only():
        assert_same_output(loss_after_backward(ours, batch), stock(**batch).loss)


def test_a_patch_on_an_activation_that_only_the_head_has(monkeypatch):
    stock, ours = with_ours(tiny_stock(transformers.ModernBertForMaskedLM, classifier_activation="silu"))
    kind = type(stock.head.act)
    monkeypatch.setattr(kind, "forward", halved(kind.forward))
    assert_stocks_step_with_one_warning(stock, ours, ragged_batch(), "forward is patched")


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only a CPU's batches get spares")
@pytest.mark.parametrize(("has_gradients", "slots"), [(True, 5), (False, 2)])
def test_spare_slots_come_only_with_gradients(has_gradients, slots, monkeypatch):
    monkeypatch.setattr(planning, "usual_row_count", lambda count, dtype: count + 3)
    base, ids = with_ours(tiny_stock())[1].bert, integers([[5, 6]], torch.int64)
    with torch.set_grad_enabled(has_gradients):
        batch = planning.prepare(base, request_of(base, {"input_ids": ids}), planning.Reads(ids, VOCAB))
    assert (len(batch.packed.packed_ids), len(batch.packed.row_of_slot)) == (5, slots)


def test_an_empty_text_keeps_its_place_among_the_pooled_rows_of_a_call_that_reads_its_summary():
    model, ids = with_ours(tiny_stock(transformers.BertForSequenceClassification))[1], integers([[5, 6, 7, 8, 9]])
    packing = {"cu_seq_lens_q": integers([0, 2, 2, 5]), "max_length_q": 3}
    logits = model(ids, attention_mask=torch.ones_like(ids), **packing).logits
    torch.testing.assert_close(logits, model(ids, **packing).logits)
