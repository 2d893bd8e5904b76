"""Padding is computed wherever it can be read, and skipped elsewhere or on request."""

import copy
import logging
import pickle
import re

import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

import mlmfast
from tests.helpers import corpora
from tests.helpers.heads import labelled
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    fast_path_only,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)

TOKENS, ENTRIES = 37, 4 * 19  # of `ragged_batch()`


@pytest.fixture
def rows(caplog):
    """How many rows each call has computed."""
    caplog.set_level(logging.DEBUG, "mlmfast")
    return lambda: [int(count) for count in re.findall(r"(\d+) rows from", caplog.text)]


@pytest.mark.parametrize(
    ("family", "source"),
    [(family, "ids") for family in FAMILIES] + [(family, "embeddings") for family in FAMILIES if family != "Esmc"],
)
def test_a_plain_mean_over_a_bare_encoder_is_stocks(family, source, rows):
    stock, ours = with_ours(tiny_stock(getattr(transformers, f"{family}Model")))
    batch = without(ragged_batch(), "labels")
    if source == "embeddings":
        batch["inputs_embeds"] = stock.get_input_embeddings()(batch.pop("input_ids")).detach()
    with fast_path_only():
        found, expected = (model(**batch).last_hidden_state for model in (ours, stock))
    for states in (found, expected):
        states.mean(1).sin().sum().backward()
    assert_same_output(found, expected)
    assert_same_gradients(ours, stock)
    assert rows() == [ENTRIES]


@pytest.mark.parametrize(
    ("head", "has_labels", "options", "expected"),
    [
        ("ForSequenceClassification", False, {}, TOKENS),
        ("ForSequenceClassification", True, {"output_hidden_states": True}, ENTRIES),
        ("ForMultipleChoice", False, {}, TOKENS),
        ("ForMaskedLM", True, {}, TOKENS),
        ("ForMaskedLM", True, {"skip_padding": False}, ENTRIES),
        ("ForMaskedLM", False, {}, ENTRIES),
        ("ForMaskedLM", False, {"skip_padding": True}, TOKENS),
        ("ForPreTraining", True, {}, TOKENS),
        ("ForTokenClassification", True, {}, TOKENS),
        ("ForTokenClassification", False, {}, ENTRIES),
        ("ForQuestionAnswering", False, {}, ENTRIES),
        ("Model", False, {"skip_padding": True, "output_hidden_states": True}, TOKENS),
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_which_calls_skip_it(head, has_labels, options, expected, training, rows):
    kind = getattr(transformers, f"Bert{head}")
    batch = labelled(kind, ragged_batch())
    batch = batch if has_labels else without(batch, "labels", "start_positions", "end_positions")
    with fast_path_only():
        with_ours(tiny_stock(kind).train(training))[1](**batch, **options)
    assert rows() == [expected]


def test_electras_discriminator_skips_it_where_its_labels_say_so(rows):
    kind = transformers.ElectraForPreTraining
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    assert_same_output(ours(**batch).logits, stock(**batch).logits)
    assert_same_step(stock, ours, batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)})
    assert rows() == [ENTRIES, TOKENS]


@pytest.mark.parametrize("way", ["call", "config", "optimize", "from_pretrained"])
def test_each_way_to_ask_gives_zeros_and_only_the_configs_is_saved(way, tmp_path, rows):
    stock, batch = tiny_stock(transformers.BertModel).eval(), without(ragged_batch(), "labels")
    stock.save_pretrained(tmp_path)
    ours = mlmfast.AutoModel.from_pretrained(tmp_path, **{"skip_padding": True} if way == "from_pretrained" else {})
    if way == "config":
        ours.config.skip_padding = True
    mlmfast.optimize(nn.Sequential(ours), skip_padding=True if way == "optimize" else None).to(DEVICE)
    found = pickle.loads(pickle.dumps(ours))(**batch, **{"skip_padding": True} if way == "call" else {})
    assert_same_output(found[0], stock(**batch)[0] * batch["attention_mask"][..., None])
    ours(**batch, skip_padding=False)
    assert rows() == [TOKENS, ENTRIES]
    ours.save_pretrained(tmp_path)
    assert ("skip_padding" in (tmp_path / "config.json").read_text()) == (way == "config")


def test_the_option_is_named_once_and_only_where_it_would_save_much(caplog):
    ours = with_ours(tiny_stock(transformers.BertModel))[1]
    ours(**without(ragged_batch((19, 18, 17)), "labels"))
    ours(**without(ragged_batch(), "labels"), skip_padding=False)
    assert not caplog.messages
    for _ in range(2):
        ours(**without(ragged_batch(), "labels"))
    (message,) = caplog.messages
    assert "51% of this batch is padding" in message and "skip_padding=True" in message


class Recurrent(nn.LSTM):
    def __init__(self, outputs):
        super().__init__(48, outputs // 2, batch_first=True, bidirectional=True, device=DEVICE)

    def forward(self, states):
        return super().forward(states)[0].contiguous()


class Maximum(nn.Linear):
    def forward(self, states):
        return super().forward(states.amax(1))


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        (transformers.BertForTokenClassification, lambda: Recurrent(2)),
        (transformers.RobertaForSequenceClassification, lambda: Maximum(48, 2, device=DEVICE)),
        (transformers.EuroBertForSequenceClassification, lambda: Recurrent(2)),
    ],
    ids=["tokens", "sequences", "late pooling"],
)
def test_a_head_of_the_users_own_in_a_stock_model_reads_stocks_padding(kind, head, rows):
    stock = tiny_stock(kind)
    stock.classifier = head()
    assert_same_step(*with_ours(stock), labelled(kind, ragged_batch()))
    assert rows() == [ENTRIES]


@pytest.mark.parametrize("family", ["DebertaV2", "Esm"])
@pytest.mark.parametrize("changes", [{}, {"relative_attention": False}], ids=["usual", "no distances"])
def test_masked_tokens_that_a_family_treats_in_its_own_way(family, changes):
    (stock, ours), batch = (
        with_ours(tiny_stock(getattr(transformers, f"{family}ForMaskedLM"), **changes)),
        ragged_batch(),
    )
    batch["input_ids"][1, 5:8], batch["labels"][1, 6] = 1, 9
    assert_same_step(stock, ours, batch)


def test_debertas_padding_keeps_its_dropout():
    """With no other dropout, a padded row of one layer varies only through the weights of its even attention."""
    config = {"num_hidden_layers": 1, "attention_probs_dropout_prob": 0.3}
    batch = {name: own[1:].repeat(200, 1) for name, own in without(ragged_batch((6, 3)), "labels").items()}
    spreads = [
        model(**batch)[0][:, -1].std(0).mean() for model in with_ours(tiny_stock(transformers.DebertaV2Model, **config))
    ]
    assert spreads[1].item() == pytest.approx(spreads[0].item(), rel=0.1)


def test_under_flash_attention_padding_that_is_read_is_left_to_stocks_code():
    from mlmfast.models.compat.arguments import request_of
    from mlmfast.models.engine.padding import Padding
    from mlmfast.models.engine.planning import Reads, prepare

    ours = with_ours(tiny_stock(transformers.BertModel))[1]
    ours.config._attn_implementation_internal = "flash_attention_2"
    reason = prepare(ours, request_of(ours, ragged_batch()), Reads(padding=Padding.RETURNED)).reason
    assert "under FlashAttention they attend to nothing" in reason and "skip_padding=True" in reason


class PlainMean(nn.Module):
    def forward(self, features):
        return features | {"sentence_embedding": features["token_embeddings"].mean(1)}


@pytest.mark.host
def test_sentence_transformers_skips_it_only_under_its_own_modules(tmp_path, rows):
    encoder = modules.Transformer(corpora.checkpoint(tmp_path, transformers.BertModel))
    stock = SentenceTransformer(modules=[encoder, modules.Pooling(48), modules.Normalize()], device="cpu")
    ours, texts = copy.deepcopy(mlmfast.optimize(mlmfast.optimize(copy.deepcopy(stock)))), ["ba be bi bo bu", "ka"]
    assert len(ours[0]._forward_pre_hooks) == 1
    for _ in range(2):
        assert_same_output(*(model.encode(texts, convert_to_tensor=True) for model in (ours, stock)))
        ours[0].auto_model(**ours.tokenizer(texts, padding=True, return_tensors="pt"))
        for model in (ours, stock):
            model.append(PlainMean())
    assert rows() == [10, 14, 14, 14]
