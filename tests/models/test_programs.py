"""A model's layers are recorded once and replayed, and no change to the model ever meets a stale program."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
import transformers
from torch import nn

from mlmfast.models.engine.survey import MEMORY
from mlmfast.ops.programs.replays import Replays
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    assert_within_tolerance,
    dropout_rates,
    fast_path_only,
    gradients,
    loss_after_backward,
    ragged_batch,
    saved_with_gaps,
    shares_in_low_precision,
    tiny_config,
    tiny_stock,
    use_libraries_for_products,
    with_ours,
    without,
)

each_family = pytest.mark.parametrize("family", FAMILIES)
on_the_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="the suite's models are on a card")


@pytest.fixture(params=["native", "libraries"] if DEVICE.type == "cpu" else ["bound"])
def each_replay(request, monkeypatch):
    if request.param == "libraries":
        use_libraries_for_products(monkeypatch)


@pytest.fixture
def recordings(monkeypatch):
    """Those that were made. One that fails, and would leave the ops to run one by one, fails the test."""
    made, record = [], Replays._record

    def noting(*args):
        try:
            made.append(record(*args))
        except Exception as error:
            pytest.fail(f"it could not be recorded: {error}")
        return made[-1]

    monkeypatch.setattr(Replays, "_record", noting)
    return made


def masked_lm(family, **changes):
    return tiny_stock(getattr(transformers, f"{family}ForMaskedLM"), **changes)


def batch_of(*lengths):
    return without(ragged_batch(lengths), "token_type_ids")


@each_family
def test_one_recording_serves_batches_of_every_shape(family, each_replay, recordings):
    stock, ours = with_ours(masked_lm(family))
    assert_same_step(stock, ours, batch_of(19, 5, 1, 12))
    made = len(recordings)
    for lengths in [(30,), (9, 9), (17, 3, 11, 2, 8, 1)]:
        assert_same_step(stock, ours, batch_of(*lengths))
    assert len(recordings) == made > 0


@each_family
def test_with_dropout_a_replay_gives_what_the_ops_give_one_by_one(family, each_replay, monkeypatch):
    rates = dropout_rates(tiny_config(getattr(transformers, f"{family}ForMaskedLM")), 0.2)
    replayed, batch = with_ours(masked_lm(family, **rates))[1], batch_of(19, 5, 12)
    one_by_one = copy.deepcopy(replayed)
    loss_after_backward(replayed, batch)
    torch.manual_seed(1)
    loss = loss_after_backward(replayed, batch)
    for name in ("cpu_backend", "triton_backend")[: 1 + (DEVICE.type == "cuda")]:
        monkeypatch.setattr(f"mlmfast.kernels.{name}.RECORDS", False)
    torch.manual_seed(1)
    assert_same_output(loss, loss_after_backward(one_by_one, batch))
    assert_same_gradients(replayed, one_by_one)


@on_the_cpu
@each_family
def test_a_native_program_in_bf16_is_within_the_rule(family, launched):
    stock, ours = with_ours(masked_lm(family))
    assert_within_tolerance(shares_in_low_precision(stock, ours, batch_of(41, 33, 20, 7), torch.bfloat16))
    assert launched["cpu::program"] > 0


def python_calls(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        # In `Function.apply`, torch 2.11 resumes a generator of its own for every argument. Later versions do not.
        count += event == "call" and frame.f_back.f_code.co_name != "unwrap_dead_wrappers"

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@on_the_cpu
@pytest.mark.parametrize(("is_training", "most"), [(True, 45), (False, 0)], ids=["training", "inference"])
def test_a_further_layer_costs_few_python_calls(is_training, most):
    counts, batch = [], batch_of(9, 4) | {"labels": torch.tensor([0, 1])}
    for layers in (2, 12):
        model = with_ours(tiny_stock(transformers.BertForSequenceClassification, num_hidden_layers=layers))[1]

        def step(model=model):
            with torch.set_grad_enabled(is_training):
                loss = model(**batch).loss
            if is_training:
                loss.backward()

        for _ in range(2):
            step()
        counts.append(python_calls(step))
    assert (counts[1] - counts[0]) / 10 <= most + 1  # One is the list of the layers.


class Doubled(nn.Linear):
    def forward(self, values):
        return 2 * super().forward(values)


def second(model):
    return model.bert.encoder.layer[1]


def in_place_of_down(model, linear):
    second(model).output.dense = linear.to(DEVICE)


def prune(model):
    up, down = second(model).intermediate.dense, second(model).output.dense
    up.weight.data, up.bias.data, down.weight.data = (
        up.weight[:40].clone(),
        up.bias[:40].clone(),
        down.weight[:, :40].clone(),
    )


def transpose_in_memory(model):
    weight = second(model).output.dense.weight
    weight.data = weight.T.contiguous().T


def tie_keys_to_queries(model):
    second(model).attention.self.key.weight = second(model).attention.self.query.weight


def untie_keys(model):
    key = second(model).attention.self.key
    key.weight = nn.Parameter(-key.weight.detach())


def drop_everything(model):
    second(model).output.dropout.p = 1.0


def misalign(model):
    for parameter in second(model).parameters():
        parameter.data = torch.cat([parameter.new_zeros(1), 2 * parameter.flatten()])[1:].view(parameter.shape)


CHANGES = {
    "an edit through data": [lambda model: second(model).output.dense.weight.data.mul_(3)],
    "new memory": [misalign],
    "a new parameter": [lambda model: setattr(second(model).output.dense, "bias", None)],
    "a new module": [lambda model: in_place_of_down(model, nn.Linear(80, 48))],
    "a new class": [lambda model: setattr(second(model).attention.self.value, "__class__", Doubled)],
    "a forward of its own": [lambda model: setattr(second(model).attention.output.dense, "forward", torch.sin)],
    "another activation": [lambda model: setattr(second(model).intermediate, "intermediate_act_fn", nn.SiLU())],
    "an activation's function": [
        lambda model: setattr(second(model).intermediate.intermediate_act_fn, "act", torch.tanh)
    ],
    "an eps": [lambda model: setattr(second(model).output.LayerNorm, "eps", 1.0)],
    "a scale": [lambda model: setattr(second(model).attention.self, "scaling", 2.0)],
    "a rate, and then the mode": [drop_everything, lambda model: model.eval()],
    "another shape": [prune],
    "other strides": [transpose_in_memory],
    "a tie, and its end": [tie_keys_to_queries, untie_keys],
    "freezing, and thawing": [lambda model: second(model).requires_grad_(False), lambda model: model.requires_grad_()],
    "fewer layers": [lambda model: model.bert.encoder.layer.pop(0)],
    "another order": [lambda model: model.bert.encoder.layer.append(model.bert.encoder.layer.pop(0))],
    "checkpointing": [lambda model: model.gradient_checkpointing_enable()],
    "the head's eps": [lambda model: setattr(model.cls.predictions.transform.LayerNorm, "eps", 1.0)],
    "the head's activation": [lambda model: setattr(model.cls.predictions.transform, "transform_act_fn", nn.ReLU())],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("one_by_one", [False, True], ids=["all layers", "each layer"])
def test_a_change_after_a_call_reaches_the_next(change, one_by_one, each_replay):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch() | {"output_hidden_states": one_by_one}
    assert_same_step(stock, ours, batch)
    for step in CHANGES[change]:
        for model in (stock, ours):
            torch.manual_seed(2)
            step(model)
        assert_same_step(stock, ours, batch)


def test_a_recording_of_texts_within_the_window_does_not_serve_longer_ones():
    stock, ours = with_ours(masked_lm("ModernBert"))
    for lengths in [(4, 3), (19, 12)]:
        assert_same_step(stock, ours, batch_of(*lengths))


def test_a_window_in_the_config_reaches_the_next_call():
    (stock, ours), batch = with_ours(masked_lm("ModernBert")), batch_of(19, 12)
    assert_same_step(stock, ours, batch)
    narrower = masked_lm("ModernBert", local_attention=4)
    narrower.load_state_dict(stock.state_dict())
    ours.config.local_attention = 4
    assert_same_step(narrower, ours, batch)


def test_a_rate_that_is_a_tensor_is_read_at_each_call():
    (stock, ours), batch, rate = with_ours(tiny_stock()), ragged_batch(), torch.tensor(1.0)
    for model in (stock, ours):
        second(model).output.dropout.p = rate
    assert_same_step(stock, ours, batch)
    rate.zero_()
    assert_same_step(stock, ours, batch)


@pytest.mark.parametrize("family", ["Bert", "Esm"])
def test_a_change_of_precision_reaches_the_next_call(family, each_replay):
    model, batch = with_ours(masked_lm(family))[1], without(batch_of(19, 5), "labels")

    def logits(own, autocast):
        with torch.no_grad(), torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
            return own(**batch).logits

    for dtype, autocast in [(torch.float32, own) for own in (None, torch.bfloat16, torch.float16)] + [
        (torch.bfloat16, None)
    ]:
        assert torch.equal(logits(model.to(dtype), autocast), logits(copy.deepcopy(model), autocast))


@pytest.mark.parametrize("kind", ["hook", "patch"])
def test_a_hook_or_a_patch_after_a_call_sends_the_next_to_stocks_code_until_it_is_gone(kind, monkeypatch):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    assert_same_step(stock, ours, batch)
    if kind == "hook":
        handles = [second(own).output.register_forward_hook(lambda module, args, out: -out) for own in (stock, ours)]
    else:
        handles = []
        monkeypatch.setattr(type(second(stock).output), "forward", lambda self, values, stream: -stream)
    with pytest.warns(UserWarning, match="own forward pass"):
        assert_same_output(ours(**batch).loss, stock(**batch).loss)
    monkeypatch.undo()
    for handle in handles:
        handle.remove()
    assert_same_step(stock, ours, batch)


def test_a_module_whose_width_is_not_what_it_says_still_gives_stocks_result():
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    for model in (stock, ours):
        prune(model)
        second(model).intermediate.dense.__class__ = Doubled
    ours.gradient_checkpointing_enable()
    assert_same_step(stock, ours, batch)


def test_a_module_that_gives_another_width_than_its_weight_still_gives_stocks_result():
    class Halved(nn.Linear):
        def forward(self, values):
            return super().forward(values)[..., :40]

    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    for model in (stock, ours):
        torch.manual_seed(2)
        in_place_of_down(model, nn.Linear(40, 48))
        second(model).intermediate.dense.__class__ = Halved
    assert_same_step(stock, ours, batch)


def test_lora_keeps_the_programs_around_its_adapters(each_replay, recordings):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, init_lora_weights=False)
    stock, ours = with_ours(peft.get_peft_model(tiny_stock(), settings))
    assert_same_step(stock, ours, ragged_batch())
    with stock.disable_adapter(), ours.disable_adapter(), fast_path_only():
        batch = ragged_batch()
        assert_same_output(ours(**batch).loss, stock(**batch).loss)
    # In each layer Q and V are called, and K and all that follows V are programs. The last layer first drops rows.
    assert max(len(recording.steps) for recording in recordings) == 2 * 4 + 1


LINEARS_IN_A_LAYER = {"ModernBert": 4, "NomicBert": 7, "Esmc": 7}


class Called(nn.Linear):
    """Any subclass is called where it stands, and so cuts the layer's program there."""


@pytest.mark.parametrize(
    ("family", "place"),
    [
        (family, place)
        for family in ("Bert", "ModernBert", "DebertaV2", "Esm", "NomicBert", "Esmc")
        for place in range(LINEARS_IN_A_LAYER.get(family, 6))
    ],
)
def test_under_autocast_no_cut_in_a_layer_loses_a_gradient(family, place, recordings):
    stock, ours = with_ours(masked_lm(family, num_hidden_layers=3))
    for layer in ours._family.layers(ours.base_model):
        attention, feed_forward, _ = ours._family.blocks(layer)
        [*attention.qkv, attention.out, *feed_forward.up, feed_forward.down][place].__class__ = Called
    assert_within_tolerance(shares_in_low_precision(stock, ours, batch_of(41, 33, 20, 7), torch.bfloat16))


@pytest.mark.parametrize("tie", [tie_keys_to_queries, lambda model: model.bert.encoder.layer.append(second(model))])
def test_tied_weights_are_recorded_once_too(tie, recordings):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    for model in (stock, ours):
        tie(model)
    for _ in range(3):
        assert_same_step(stock, ours, batch)
    assert len(recordings) == 2  # the layers, and the head


def test_a_model_that_changes_at_every_call_is_not_recorded_until_it_settles(recordings):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    ours.gradient_checkpointing_enable()
    counts = []
    for eps in [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.6, 0.6]:
        for model in (stock, ours):
            second(model).output.LayerNorm.eps = eps
        assert_same_step(stock, ours, batch)
        counts.append(len(recordings))
    assert counts[2] == counts[5] < counts[6] == counts[7]


def test_a_weight_that_shrinks_before_the_backward_pass_is_refused(each_replay):
    model = with_ours(tiny_stock())[1]
    loss = model(**ragged_batch(), return_logits=False).loss
    second(model).output.LayerNorm.half()
    with pytest.raises(RuntimeError, match="changed its dtype or its shape"):
        loss.backward()


def test_saved_tensors_may_come_back_with_other_strides(each_replay):
    model, batch = with_ours(tiny_stock())[1], ragged_batch()
    transpose_in_memory(model)
    loss_after_backward(model, batch)
    expected = copy.deepcopy(gradients(model))

    def restrided(tensor):
        return tensor.T.contiguous().T if tensor.ndim == 2 and tensor.is_contiguous() else tensor.contiguous()

    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), restrided):
        loss = model(**batch, return_logits=False).loss
    loss.backward()
    torch.testing.assert_close(gradients(model), expected)


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "DebertaV2"])
@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "one by one"])
def test_every_saved_tensor_may_come_back_with_gaps(family, is_recorded, backend, monkeypatch):
    if not is_recorded:
        monkeypatch.setattr(f"mlmfast.kernels.{backend}_backend.RECORDS", False)
    # DeBERTa's table would pass through torch's own layer_norm, which misreads such tensors in stock too.
    changes = {"norm_rel_ebd": "none"} if family == "DebertaV2" else {}
    model, batch = with_ours(masked_lm(family, **changes))[1], batch_of(9, 4) | {"return_logits": False}
    loss_after_backward(model, batch)
    expected = copy.deepcopy(gradients(model))

    model.zero_grad()
    with saved_with_gaps():
        loss = model(**batch).loss
    loss.backward()
    torch.testing.assert_close(gradients(model), expected)


def test_programs_are_neither_stored_nor_keep_a_model_or_an_old_weight_alive(each_replay):
    model = with_ours(tiny_stock())[1]
    with_a_cycle = second(model).attention.output.dense
    with_a_cycle.forward, replaced = with_a_cycle.forward, weakref.ref(with_a_cycle)
    loss_after_backward(model, ragged_batch())
    second(model).attention.output.dense = with_a_cycle = nn.Linear(48, 48, device=DEVICE)
    loss_after_backward(model, ragged_batch())
    assert MEMORY in vars(model.bert) and MEMORY.encode() not in pickle.dumps(model)
    gc.collect()
    assert replaced() is None
    gc.disable()
    try:
        old_weight, layer = weakref.ref(second(model).output.dense.weight), weakref.ref(second(model))
        in_place_of_down(model, nn.Linear(80, 48))
        assert old_weight() is None
        loss_after_backward(model, ragged_batch())
        del model
        assert layer() is None
    finally:
        gc.enable()
