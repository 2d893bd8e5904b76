"""Every head of every family against stock, at a tiny size."""

import inspect
import logging
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import mlmfast
from tests.support import (
    DEVICE,
    FAMILIES,
    VOCAB,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    fast_path_only,
    integers,
    loss_after_backward,
    packed_form,
    ragged_batch,
    tiny_config,
    tiny_stock,
    with_ours,
    without,
)

AUTO_NAMES = [name for name in mlmfast.__all__ if name.startswith("AutoModel")]
KINDS = [
    getattr(transformers, name)
    for family in FAMILIES
    for auto in AUTO_NAMES
    if hasattr(transformers, name := family + (auto.removeprefix("AutoModel") or "Model"))
]


def kinds(*words):
    chosen = [kind for kind in KINDS if any(word in kind.__name__ for word in words)]
    return pytest.mark.parametrize("kind", chosen, ids=lambda kind: kind.__name__)


def labelled(kind, batch):
    """The batch with the labels that this head takes."""
    name, mask = kind.__name__, batch["attention_mask"]
    choice = torch.randint(2, mask.shape[:1], device=DEVICE)
    if "MPNet" in name and "input_ids" in batch:  # Its padding id is always 1.
        batch = batch | {"input_ids": batch["input_ids"].clamp(min=1)}
    if "Answering" in name:
        start, end = torch.multinomial(mask.float(), 2, replacement=True).T
        return without(batch, "labels") | {"start_positions": start, "end_positions": end}
    if "Choice" in name:
        return {key: value.unflatten(0, (-1, 2)) for key, value in batch.items()} | {"labels": choice[::2]}
    if "Token" in name:
        return batch | {"labels": torch.where(batch["labels"] < 0, -100, batch["labels"] % 2)}
    if name == "ElectraForPreTraining":
        return batch | {"labels": (batch["labels"] > 0).long()}
    if "PreTraining" in name:
        return batch | {"sentence_order_label" if "Albert" in name else "next_sentence_label": choice}
    return batch if "MaskedLM" in name else batch | {"labels": choice} if "For" in name else without(batch, "labels")


def asking_for_logits(model):
    return {} if model.get_output_embeddings() is None else {"return_logits": True}


def results(model, batch, mask=None, skip_padding=False):
    """Runs forward and backward. Gives the loss and each output, at real tokens where it has a row for each."""
    mask = batch["attention_mask"].bool() if mask is None else mask
    model.zero_grad()
    is_ours = hasattr(model, "_stock_class")
    options = asking_for_logits(model) if is_ours else {}
    skip_padding |= type(model).__name__ == "DebertaV2ForQuestionAnswering"  # Its padding has no packed path.
    if is_ours and skip_padding and "Answering" in type(model).__name__:
        options["skip_padding"] = True
    with fast_path_only():
        output = model(**batch, **options)
    by_token = ("last_hidden_state", "prediction_logits", "start_logits", "end_logits")
    by_token += (
        ("logits",) if any(word in type(model).__name__ for word in ("Token", "MaskedLM", "ElectraForPre")) else ()
    )
    found = {name: value[mask] if name in by_token else value for name, value in output.items()}
    if "start_logits" in output and skip_padding and not is_ours:
        pairs = ((output[f"{side}_logits"], batch[f"{side}_positions"]) for side in ("start", "end"))
        found["loss"] = sum(F.cross_entropy(x.masked_fill(~mask, -torch.inf), y) for x, y in pairs) / 2
    (found["loss"] if "loss" in found else sum(value.sin().mean() for value in found.values())).backward()
    return found


def assert_same_results(found, expected, ours, stock):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert_same_output(found[name], value)
    assert_same_gradients(ours, stock)


def test_the_kinds_are_all_that_transformers_has():
    assert len(KINDS) == 8 + 2 * 7 + 7 * 6 + 3 * 4


@kinds("")
def test_outputs_loss_and_gradients(kind, backend, launched):
    if (
        backend == "triton"
        and DEVICE.type == "cpu"
        and not (kind.__name__.startswith("Bert") or "MaskedLM" in kind.__name__)
    ):
        pytest.skip("the interpreter is slow, and gets all of BERT's heads and one of each other family's")
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    assert_same_results(results(ours, batch), results(stock, batch), ours, stock)
    assert launched["pack"] == 1
    assert launched["attention_forward"] == (stock.config.num_hidden_layers if backend == "triton" else 0)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


@kinds("MaskedLM", "PreTraining")
def test_training_without_logits(kind, backend):
    assert_same_step(*with_ours(tiny_stock(kind)), labelled(kind, ragged_batch()))


@kinds("Model", "MaskedLM", "PreTraining", "Next", "Classification", "Answering")
def test_packed_input_gives_what_each_sequence_gives_alone(kind):
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    packed = packed_form(batch, [name for name, value in batch.items() if value.ndim == 1])
    found = results(ours, packed, torch.ones_like(packed["input_ids"], dtype=torch.bool))
    assert_same_results(found, results(stock, batch, skip_padding=True), ours, stock)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40)
@given(
    head=st.integers(0, 167),
    lengths=st.lists(st.integers(1, 24), min_size=4, max_size=4).map(lambda drawn: sorted(drawn, reverse=True)),
    masking=st.sampled_from(["right", "left", "holes", "fillers", "absent"]),
    mask_dtype=st.sampled_from([torch.int64, torch.int32, torch.float32]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    options=st.sets(st.sampled_from(["no types", "positions", "embeds", "tuple", "states", "positional", "eval"])),
    backend_name=st.sampled_from(["cpu" if DEVICE.type == "cpu" else "triton"] * 3 + ["torch"]),
)
def test_drawn_calls(monkeypatch, recwarn, family, head, lengths, masking, mask_dtype, dtype, options, backend_name):
    """Whichever path serves the call, real tokens get stock's results. Only its mask may send it to stock's."""
    heads = [kind for kind in KINDS if kind.__name__.startswith(family)]
    kind = heads[head % len(heads)]
    monkeypatch.setenv("MLMFAST_BACKEND", backend_name if dtype == torch.float32 else "torch")
    stock, ours = with_ours(tiny_stock(kind).to(dtype).train("eval" not in options))
    batch = ragged_batch([lengths[0]] * 4 if masking == "absent" else lengths, left=masking == "left")
    mask = batch["attention_mask"]
    if masking == "holes":
        mask[:, 2::5] = 0
        batch["labels"][:, 2::5] = -100
    if masking == "fillers" and "embeds" not in options:
        batch["input_ids"][(mask == 0) & (mask.roll(1, 1) == 1)] = 2
    batch["labels"][0, 0] = 5
    if "positions" in options:
        batch["position_ids"] = torch.arange(7, 7 + lengths[0], device=DEVICE).repeat(4, 1)
    if "embeds" in options:
        width = stock.get_input_embeddings().embedding_dim
        batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, width, device=DEVICE, dtype=dtype)
    if "DistilBertForMultiple" in kind.__name__:  # Stock cannot take positions for each choice.
        batch.pop("position_ids", None)
    call = labelled(kind, without(batch, "token_type_ids") if "no types" in options else batch)
    call["attention_mask"] = None if masking == "absent" else call["attention_mask"].to(mask_dtype)
    call |= {"output_hidden_states": "states" in options, "return_dict": "tuple" not in options}
    names = list(inspect.signature(stock.forward).parameters)[:4] if "positional" in options else []

    def tensors(model, **extra):
        output = model(*map(call.get, names), **without(call, *names), **extra)
        parts = output if "tuple" in options else output.to_tuple()
        places.append([part is None for part in parts])
        flat = [own for part in parts if part is not None for own in (part if isinstance(part, tuple) else [part])]
        least_dimensions = 2 if "Answering" in kind.__name__ or "ElectraForPre" in kind.__name__ else 3
        by_token = [own.shape[:2] == mask.shape and own.ndim >= least_dimensions for own in flat]
        flat = [own[mask.bool()] if has_rows else own for own, has_rows in zip(flat, by_token, strict=True)]
        sum(own.sin().mean() for own in flat).backward()
        return flat

    recwarn.clear()
    places = []
    for found, expected in zip(tensors(ours, **asking_for_logits(ours)), tensors(stock), strict=True):
        assert_same_output(found, expected)
    assert places[0] == places[1]
    assert_same_gradients(ours, stock)
    for message in (str(own.message) for own in recwarn if "mlmfast" in str(own.message)):
        reasons = {
            "left": "pools the first position",
            "holes": "mask has holes|hides tokens",
            "fillers": "hides tokens",
        }
        assert "skip_padding" in message or re.search(reasons[masking], message)
        assert "hides tokens" not in message or family in ("DebertaV2", "Esm")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "parameters"])
@kinds("ModernBertFor", "Masked", "DistilBertForSeq", "PreTraining", "AlbertModel", "EsmModel", "EuroBertModel")
def test_16_bit_results_have_stocks_dtypes(kind, autocast, dtype):
    stock, ours = with_ours(tiny_stock(kind).to(torch.float32 if autocast else dtype))
    batch = labelled(kind, ragged_batch())
    with torch.autocast(DEVICE.type, dtype, enabled=autocast):
        found, expected = results(ours, batch), results(stock, batch)
    assert {name: own.dtype for name, own in found.items()} == {name: own.dtype for name, own in expected.items()}


@kinds("Sequence", "Choice", "Next")
def test_a_head_that_reads_the_first_position_computes_the_last_layer_for_it_alone(kind):
    class Counting(torch.nn.Linear):
        def forward(self, values):
            rows.append(len(values))
            return super().forward(values)

    ours, rows = with_ours(tiny_stock(kind, **{"classifier_pooling": "bos"} if "Euro" in kind.__name__ else {}))[1], []
    for layer in ours._family.layers(ours.base_model):
        ours._family.blocks(layer).feed_forward.up[0].__class__ = Counting
    ours(**labelled(kind, ragged_batch()))
    assert rows[-2:] == [37, 4]


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(1, [0.5, -1.0, 2.0, 0.0]), (3, [[1.0, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0]]), (3, [2, 0, -100, 1])],
    ids=["regression", "multi-label", "classes"],
)
def test_each_kind_of_sequence_loss(classes, labels):
    stock, ours = with_ours(tiny_stock(transformers.BertForSequenceClassification, num_labels=classes))
    assert_same_step(stock, ours, ragged_batch() | {"labels": torch.tensor(labels, device=DEVICE)})
    assert ours.config.problem_type == stock.config.problem_type


@pytest.mark.parametrize("path", ["classifier", "roberta.pooler"])
def test_a_head_of_the_users_own_gets_every_position(path, launched):
    class Maximum(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.amax(1))

    kind = (
        transformers.RobertaForSequenceClassification if path == "classifier" else transformers.RobertaForMultipleChoice
    )
    stock = tiny_stock(kind)
    stock.set_submodule(path, Maximum(48, 2 if path == "classifier" else 48, device=DEVICE))
    assert_same_step(*with_ours(stock), labelled(kind, ragged_batch((9, 9, 9, 9))))
    assert launched["pack"] == 1


@kinds("DistilBertForSequence", "ModernBertForSequence", "ertForPreTraining", "DebertaV2ForSequence", "MPNetForSeq")
def test_pooling_padding_runs_stocks_code(kind):
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch(left=True))
    with pytest.warns(UserWarning, match="pools the first position"):
        assert torch.equal(ours(**batch).loss, stock(**batch).loss)


def test_pre_training_keeps_the_place_of_its_logits():
    kind = transformers.BertForPreTraining
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    output, expected = ours(**batch, num_items_in_batch=1), stock(**batch)
    with pytest.warns(UserWarning, match="return_logits=True"):
        assert output.prediction_logits is None and output[1] is None
    assert_same_output(output[0], expected[0])
    assert_same_output(output[2], expected[2])
    assert list(ours(**without(batch, "next_sentence_label"))) == ["prediction_logits", "seq_relationship_logits"]
    packed = packed_form(batch, ["next_sentence_label"]) | {"max_labels": int((batch["labels"] >= 0).sum())}
    assert_same_step(stock, ours, batch, packed)


def test_token_labels_at_padding_none_at_all_and_out_of_range():
    kind = transformers.BertForTokenClassification
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    careless = batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, 1)}
    with pytest.warns(UserWarning, match="labels at padding are ignored"):
        assert_same_output(ours(**careless).loss, stock(**batch).loss)
    assert loss_after_backward(ours, batch | {"labels": torch.full_like(batch["labels"], -100)}) == 0
    batch["labels"][1, 2] = 2
    with pytest.raises(ValueError, match=r"labels\[1, 2\] is 2, outside 0 to 1"):
        ours(**batch)


def test_arguments_that_python_would_refuse():
    ours, ids = with_ours(tiny_stock(transformers.DistilBertModel))[1], integers([[5, 6]])
    with pytest.raises(TypeError, match="multiple values for argument 'input_ids'"):
        ours(ids, input_ids=ids)
    with pytest.raises(TypeError, match="too many positional"):
        ours(ids, None, None, None, None)


@pytest.mark.parametrize("name", AUTO_NAMES)
def test_auto_classes_and_checkpoints_in_both_directions(name, tmp_path, launched):
    model = getattr(mlmfast, name).from_config(tiny_config())
    model.save_pretrained(tmp_path)
    for library in (transformers, mlmfast):
        loaded, report = getattr(library, name).from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert (
            loaded.config.architectures
            == [type(model).__name__]
            == [name.replace("AutoModelF", "BertF").replace("Auto", "Bert")]
        )
        assert all(map(torch.equal, loaded.state_dict().values(), model.state_dict().values()))
        loaded(torch.tensor([[[5, 6]]] if "Choice" in name else [[5, 6]]))
    assert launched["pack"] == 1


def test_an_unsupported_model_loads_and_runs_as_stock_with_one_warning(tmp_path):
    stock = tiny_stock(transformers.MegatronBertForMaskedLM).eval().cpu()
    stock.save_pretrained(tmp_path)
    ids = torch.randint(VOCAB, (2, 5))
    with pytest.warns(UserWarning, match="no supported encoder in MegatronBertForMaskedLM") as caught:
        assert torch.equal(mlmfast.AutoModelForMaskedLM.from_pretrained(tmp_path)(ids).logits, stock(ids).logits)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:mlmfast")
def test_the_log_names_each_calls_path(backend, caplog):
    ours, batch = with_ours(tiny_stock(attn_implementation="eager"))[1], ragged_batch()
    with caplog.at_level(logging.DEBUG, "mlmfast"):
        ours(**batch)
        ours(**batch, output_attentions=True)
    assert caplog.messages == [
        f"packed path on the {backend} backend: 37 rows from 4×19",
        "stock path, because output_attentions needs the attention matrices",
    ]
