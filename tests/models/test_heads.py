"""Every head of every family against stock, at a tiny size."""

import inspect
import logging

import pytest
import torch
import transformers

import mlmfast
from tests.helpers.heads import AUTO_NAMES, KINDS, assert_same_results, kinds, labelled, results
from tests.helpers.support import (
    DEVICE,
    HAS_GTE,
    VOCAB,
    assert_same_output,
    assert_same_step,
    integers,
    loss_after_backward,
    packed_form,
    ragged_batch,
    tiny_config,
    tiny_stock,
    with_ours,
    without,
)


def test_the_kinds_are_all_that_transformers_has():
    assert len(KINDS) == 8 + 2 * 7 + 7 * 6 + 5 + (5 if HAS_GTE else 4) * 4


@kinds("")
def test_outputs_loss_and_gradients(kind, backend, launched):
    family, head = KINDS[kind]
    if backend == "triton" and DEVICE.type == "cpu" and family != "Bert" and head != "ForMaskedLM":
        pytest.skip("the interpreter is slow, and gets all of BERT's heads and one of each other family's")
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    at_once = {} if ours.get_output_embeddings() is None else {"return_logits": True}
    assert_same_results(results(ours, batch | at_once), results(stock, batch), ours, stock)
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
    assert_same_results(found, results(stock, batch, answers_among_tokens=True), ours, stock)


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

    pooling_the_first = {"EuroBert": {"classifier_pooling": "bos"}}
    ours, rows = with_ours(tiny_stock(kind, **pooling_the_first.get(KINDS[kind][0], {})))[1], []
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


@kinds("DistilBertForSequence", "ertForPreTraining", "RobertaForSequence")
def test_a_first_position_that_is_padding_is_computed_for_the_pooler(kind):
    assert_same_step(*with_ours(tiny_stock(kind)), labelled(kind, ragged_batch(left=True)))


def test_pre_training_keeps_the_place_of_its_logits():
    kind = transformers.BertForPreTraining
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    output, expected = ours(**batch, num_items_in_batch=1, return_logits=False), stock(**batch)
    assert output.prediction_logits is None and output["prediction_logits"] is None and output[1] is None
    assert_same_output(output[0], expected[0])
    assert_same_output(output[2], expected[2])
    assert list(ours(**without(batch, "next_sentence_label"))) == ["prediction_logits", "seq_relationship_logits"]
    packed = packed_form(batch, ["next_sentence_label"]) | {"max_labels": int((batch["labels"] >= 0).sum())}
    assert_same_step(stock, ours, batch, packed)


def test_token_labels_at_padding_none_at_all_and_out_of_range():
    kind = transformers.BertForTokenClassification
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    careless = batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, 1)}
    assert_same_step(stock, ours, careless)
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
