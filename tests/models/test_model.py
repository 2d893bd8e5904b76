"""An optimised BERT against stock transformers, on every backend: results, arguments and bad input."""

import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mlmfast.kernels import cpu_products
from mlmfast.reference.bert import masked_lm_loss
from tests.helpers.support import (
    DEVICE,
    VOCAB,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    fast_path_only,
    gradients,
    integers,
    loss_after_backward,
    noted_dropouts,
    ragged_batch,
    tiny_stock,
    use_libraries_for_products,
    with_ours,
    without,
)


def test_the_reference_model_matches_transformers():
    stock, batch = tiny_stock(), ragged_batch()
    twin = copy.deepcopy(stock)
    loss = masked_lm_loss(twin.state_dict(keep_vars=True), **batch, layers=2, heads=3)
    loss.backward()
    assert_same_output(loss, loss_after_backward(stock, batch))
    assert_same_gradients(twin, stock)


@pytest.mark.parametrize(
    "changes",
    [{}, {"hidden_act": "gelu_new"}, {"hidden_act": "relu"}, {"tie_word_embeddings": False}, {"num_hidden_layers": 1}],
    ids=str,
)
def test_loss_and_gradients(backend, changes):
    assert_same_step(*with_ours(tiny_stock(**changes)), ragged_batch())


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=3).map(lambda drawn: sorted(drawn, reverse=True)),
    left=st.booleans(),
    mask_dtype=st.sampled_from([torch.int64, torch.bool, torch.float32]),
    absent=st.sets(st.sampled_from(["token_type_ids", "attention_mask"])),
    own_positions=st.booleans(),
    training=st.booleans(),
)
@pytest.mark.short
def test_drawn_calls(backend, lengths, left, mask_dtype, absent, own_positions, training):
    batch = ragged_batch(lengths, left)
    batch["attention_mask"] = batch["attention_mask"].to(mask_dtype)
    if own_positions:
        positions = torch.arange(5, 64) if "attention_mask" in absent else torch.randperm(64)
        batch["position_ids"] = positions[None, : max(lengths)].to(DEVICE)
    assert_same_step(*with_ours(tiny_stock().train(training)), without(batch, *absent))


@pytest.mark.host
@pytest.mark.parametrize("frozen", ["nothing", "dense.weight"])
@pytest.mark.parametrize("activation", ["gelu", "relu"], ids=["fused layer", "separate ops"])
def test_products_that_are_not_torchs(monkeypatch, activation, frozen):
    for name, value in {"FP32_IS_OURS": True, "_LEAST_SIZE": 1, "_LEAST_WORK": 1}.items():
        monkeypatch.setattr(cpu_products, name, value)
    use_libraries_for_products(monkeypatch)
    stock = tiny_stock(hidden_act=activation).cpu()
    batch = {name: value.cpu() for name, value in ragged_batch().items()}
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(frozen not in name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert_same_step(*with_ours(stock), batch)
    assert sum(event.name == "mlmfast::cpu::product" for event in profiler.events()) >= 2 * 6 * 2


def test_the_bare_encoder_with_its_pooler_and_hidden_states(backend):
    (stock, ours), batch = with_ours(tiny_stock(transformers.BertModel)), without(ragged_batch(), "labels")
    with fast_path_only():
        expected, output = (model(**batch, output_hidden_states=True) for model in (stock, ours))
    assert list(output) == list(expected)
    assert_same_output(output.pooler_output, expected.pooler_output)
    for state, wanted in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert_same_output(state, wanted)
    for result in (expected, output):
        (result.pooler_output.sum() + result.last_hidden_state.sin().sum() + result[2][1].sum()).backward()
    assert_same_gradients(ours, stock)


def test_a_selection_of_hidden_states_keeps_its_gaps(backend):
    batch = ragged_batch((9, 9))
    expected, states = (model(**batch, output_hidden_states=[1]).hidden_states for model in with_ours(tiny_stock()))
    assert [state is None for state in states] == [state is None for state in expected]
    assert_same_output(states[1], expected[1])


def test_inputs_embeds(backend):
    (stock, ours), batch = with_ours(tiny_stock()), without(ragged_batch(), "input_ids")
    theirs, own = (x.requires_grad_() for x in torch.randn(4, 19, 48, device=DEVICE).repeat(2, 1, 1, 1).unbind())
    assert_same_step(stock, ours, batch | {"inputs_embeds": theirs}, batch | {"inputs_embeds": own})
    assert_same_output(own.grad, theirs.grad)


def test_masked_fillers_and_holes_give_stocks_vectors(backend):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch((19, 8, 12))
    batch["input_ids"][1, 8:] = 1  # as ColBERT fills a query
    batch["labels"][1, 10] = 5
    batch["attention_mask"][0, 4:7] = 0
    batch["input_ids"][0, 5], batch["labels"][0, 5] = 0, -100
    assert_same_step(stock, ours, batch)
    read = batch["input_ids"] != 0
    assert_same_output(*(model.bert(**without(batch, "labels"))[0][read] for model in (ours, stock)))


@pytest.mark.parametrize("filler", [0, 5])
def test_a_row_that_is_all_masked_is_finite_and_disturbs_no_other(backend, filler):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    others = {name: value[[0, 2, 3]] for name, value in batch.items()}
    batch["attention_mask"][1], batch["input_ids"][1], batch["labels"][1] = 0, filler, -100
    assert_same_step(stock, ours, others, batch)
    assert ours.eval()(**batch).logits.isfinite().all()


@pytest.mark.parametrize("emptied", [("labels",), ("labels", "attention_mask", "input_ids")])
def test_no_labels_give_a_loss_of_zero_and_gradients_of_zeros(backend, emptied):
    ours, batch = with_ours(tiny_stock())[1], ragged_batch()
    for name in emptied:
        batch[name].fill_(-100 if name == "labels" else 0)
    assert loss_after_backward(ours, without(batch, "attention_mask") | {"max_labels": 0}).item() == 0
    assert loss_after_backward(ours, batch).item() == 0
    assert all(not parameter.grad.any() for parameter in ours.parameters())


def test_labels_at_padding_count_as_in_stock(backend):
    batch = ragged_batch()
    assert_same_step(*with_ours(tiny_stock()), batch | {"labels": batch["input_ids"]})


@pytest.mark.parametrize("how", ["boundaries", "boundaries without a read", "boundaries alone", "positions"])
def test_packed_input_gives_what_each_sequence_gives_alone(backend, how):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    real = batch["attention_mask"].bool()
    packed = {name: value[real][None] for name, value in without(batch, "attention_mask").items()}
    if how != "boundaries alone":
        packed["position_ids"] = torch.arange(19, device=DEVICE).expand_as(real)[real][None]
    if how != "positions":
        packed |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], integers([0, 19, 24, 25, 37]))
        packed |= {"max_length_q": 19, "max_length_k": 19}
    assert_same_step(stock, ours, batch, packed | ({"max_labels": 30} if how == "boundaries without a read" else {}))


def test_positions_that_restart_split_every_row(backend):
    (stock, ours), batch = with_ours(tiny_stock()), without(ragged_batch((6, 6, 6, 6)), "attention_mask")
    packed = {name: value.view(2, 12) for name, value in batch.items()}
    assert_same_step(stock, ours, batch, packed | {"position_ids": integers([[*range(6)] * 2])})


def test_one_mask_row_on_the_host_serves_the_whole_batch():
    batch, mask = ragged_batch((6, 6)), torch.tensor([[1, 1, 1, 1, 0, 0]])
    full = batch | {"attention_mask": mask.repeat(2, 1).to(DEVICE)}
    assert_same_step(*with_ours(tiny_stock()), full, batch | {"attention_mask": mask})


def test_returned_hidden_states_receive_stocks_gradients(backend):
    batch, found = ragged_batch(), []
    for model in with_ours(tiny_stock()):
        output = model(**batch, output_hidden_states=True)
        found.append(torch.stack(torch.autograd.grad(output.loss, output.hidden_states)))
    assert_same_output(found[1], found[0])


def test_second_order_gradients_are_refused(backend):
    ours = with_ours(tiny_stock())[1]
    with pytest.raises(RuntimeError, match="no second-order gradients"):
        torch.autograd.grad(ours(**ragged_batch()).loss, list(ours.parameters()), create_graph=True)


def test_packed_input_is_pooled_for_each_sequence(backend):
    (stock, ours), batch = with_ours(tiny_stock(transformers.BertModel)), ragged_batch()
    output = ours(batch["input_ids"][batch["attention_mask"].bool()][None], cu_seq_lens_q=integers([0, 19, 24, 25, 37]))
    assert_same_output(output.pooler_output, stock(batch["input_ids"], batch["attention_mask"]).pooler_output)


def test_accumulation_with_num_items_in_batch_equals_one_step(backend):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    count = (batch["labels"] != -100).sum()
    for row in range(4):
        ours(**{name: value[row : row + 1] for name, value in batch.items()}, num_items_in_batch=count).loss.backward()
    loss_after_backward(stock, batch)
    assert_same_gradients(ours, stock)


@pytest.mark.short
def test_dropout_is_set_by_the_seed_and_its_gradient_is_that_of_its_loss(backend):
    ours = with_ours(tiny_stock(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2))[1]
    batch = ragged_batch()

    def loss_with_seed(seed):
        torch.manual_seed(seed)
        return loss_after_backward(ours, batch).item()

    assert loss_with_seed(2) != loss_with_seed(1) == loss_with_seed(1)
    direction = {name: gradient.clone() for name, gradient in gradients(ours).items()}
    slope, size, losses = sum(gradient.square().sum() for gradient in direction.values()).item(), 1e-3, []
    for move in (size, -2 * size):
        for name, parameter in ours.named_parameters():
            parameter.data += move * direction[name]
        losses.append(loss_with_seed(1))
    assert (losses[0] - losses[1]) / (2 * size) == pytest.approx(slope, rel=5e-3)


def test_the_fused_layer_drops_what_its_separate_kernels_drop(backend, launched):
    class Linear(torch.nn.Linear):
        pass

    fused = with_ours(tiny_stock(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.3))[1]
    separate, batch = copy.deepcopy(fused), ragged_batch()
    for layer in separate.bert.encoder.layer:
        layer.output.dense.__class__ = Linear
    losses = []
    for model in (fused, separate):
        torch.manual_seed(1)
        losses.append(loss_after_backward(model, batch))
    assert_same_output(*losses)
    assert_same_gradients(fused, separate)


def test_every_dropout_has_a_mask_of_its_own_and_its_own_rate(triton_backend, monkeypatch):
    seen = noted_dropouts(monkeypatch)
    with_ours(tiny_stock(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.3))[1](**ragged_batch())
    assert seen == list(enumerate([0.2] + [0.3, 0.2, 0.2] * 2))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", VOCAB, r"input_ids\[1, 2\] is 97, outside 0 to 96"),
        ("input_ids", -1, r"input_ids\[1, 2\] is -1, outside 0 to 96"),
        ("token_type_ids", 2, r"token_type_ids\[1, 2\] is 2, outside 0 to 1"),
        ("position_ids", 64, r"position_ids\[1, 2\] is 64, outside 0 to 63"),
        ("labels", VOCAB, r"labels\[1, 2\] is 97, outside 0 to 96"),
        ("labels", -1, r"labels\[1, 2\] is -1, outside 0 to 96"),
    ],
)
def test_values_out_of_range(backend, name, value, message, launched):
    batch = ragged_batch() | {"position_ids": torch.arange(19, device=DEVICE).repeat(4, 1)}
    batch[name][1, 2] = value
    before = copy.deepcopy(batch)
    with pytest.raises(ValueError, match=message):
        with_ours(tiny_stock())[1](**batch)
    assert launched == {"pack": 1}
    assert all(torch.equal(batch[name], before[name]) for name in batch)


def test_513_tokens():
    ours, ids = with_ours(tiny_stock(max_position_embeddings=512))[1], integers([[5] * 513])
    with pytest.raises(ValueError, match="the input has 513 tokens, but the model's limit is 512"):
        ours(ids)
    with pytest.raises(ValueError, match=r"sequence 0 has 513 tokens, but the limit .* is 512"):
        ours(ids, labels=ids, cu_seq_lens_q=integers([0, 513]))


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("input_ids", lambda x: x.float(), TypeError, "input_ids has dtype torch.float32"),
        ("input_ids", lambda x: x[0], ValueError, r"input_ids has shape \[19\], but must be \[batch, length\]"),
        ("input_ids", lambda x: x[:0], ValueError, "needs at least 1 token"),
        ("input_ids", lambda x: None, ValueError, "exactly one of input_ids or inputs_embeds"),
        ("input_ids", lambda x: x.to("meta"), ValueError, f"input_ids is on meta, but must be on {DEVICE}"),
        (
            "attention_mask",
            lambda x: x[:, 1:],
            ValueError,
            r"attention_mask has shape \[4, 18\], but must be \[4, 19\]",
        ),
        ("token_type_ids", lambda x: x[:2], ValueError, r"token_type_ids has shape \[2, 19\], but must be \[4, 19\]"),
        ("labels", lambda x: x[:3], ValueError, r"labels has shape \[3, 19\], but must be \[4, 19\]"),
        ("max_labels", lambda x: 1, ValueError, r"max_labels is 1, but there are \d+ labelled positions"),
    ],
)
def test_malformed_arguments(name, spoil, error, message):
    batch = ragged_batch()
    with pytest.raises(error, match=message):
        with_ours(tiny_stock())[1](**batch | {name: spoil(batch.get(name))})


def test_an_unknown_backend(monkeypatch):
    monkeypatch.setenv("MLMFAST_BACKEND", "cuda")
    with pytest.raises(ValueError, match="MLMFAST_BACKEND is 'cuda', but must be 'triton', 'cpu' or 'torch'"):
        with_ours(tiny_stock())[1](**ragged_batch())


@pytest.mark.parametrize("rate", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_each_kind_of_dropout_alone_acts_anew_at_each_call_and_only_in_training(backend, rate):
    ours, batch = with_ours(tiny_stock(num_hidden_layers=1, **{rate: 0.3}))[1], ragged_batch()
    ours.bert.embeddings.dropout.p = 0.0
    losses = [ours.train(training)(**batch).loss.item() for training in (True, True, False, False)]
    assert len(set(losses)) == 3 and losses[2] == losses[3]
