"""Question answering, whose softmax runs over the padding too."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import mlmfast
from tests.helpers.heads import KINDS, labelled
from tests.helpers.support import (
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    fast_path_only,
    integers,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)

BERT = transformers.BertForQuestionAnswering
ANSWERERS = [kind for kind in KINDS if "Answering" in kind.__name__]


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("kind", ANSWERERS, ids=lambda kind: kind.__name__)
def test_a_loss_of_the_users_own_reads_stocks_logits_at_padding(kind, left, recwarn, launched):
    stock, ours = with_ours(tiny_stock(kind))
    batch = labelled(kind, ragged_batch((19, 17, 16, 18), left))
    starts, call = batch["start_positions"], without(batch, "start_positions", "end_positions")
    outputs = [model(**call) for model in (ours, stock)]
    for output in outputs:
        F.cross_entropy(output.start_logits + output.end_logits, starts, label_smoothing=0.1).backward()
    for side in ("start_logits", "end_logits"):
        assert_same_output(outputs[0][side], outputs[1][side])
    assert_same_gradients(ours, stock)
    took_stocks_path = any("mlmfast" in str(own.message) for own in recwarn)
    assert not took_stocks_path or (left and kind.__name__.startswith(("ModernBert", "MPNet", "Deberta")))
    assert launched["pack"] == 1


def test_the_loss_in_evaluation_mode_is_stocks_and_counts_positions_at_padding():
    stock, ours = with_ours(tiny_stock(BERT).eval())
    positions = dict.fromkeys(["start_positions", "end_positions"], integers([3, 9, 500, -1], torch.int64))
    assert_same_step(stock, ours, without(ragged_batch(), "labels") | positions)


@pytest.mark.parametrize("way", ["optimize", "argument", "config"])
def test_skipped_padding_is_not_computed_and_is_never_an_answer(way, caplog):
    ours, batch = with_ours(tiny_stock(BERT))[1], without(ragged_batch(), "labels")
    mlmfast.optimize(ours, skip_padding=True if way == "optimize" else None)
    if way == "config":
        ours.config.skip_padding = True
    with fast_path_only(), caplog.at_level("DEBUG", "mlmfast"):
        output = ours(**batch, **{"skip_padding": True} if way == "argument" else {})
        ours(**batch, skip_padding=False)
    assert not output.start_logits.softmax(1)[batch["attention_mask"] == 0].any()
    assert [message.partition(": ")[2] for message in caplog.messages] == ["37 rows from 4×19", "76 rows from 4×19"]


def test_an_answer_at_padding_gets_stocks_loss_even_where_padding_is_to_be_skipped():
    (stock, ours), batch = with_ours(tiny_stock(BERT)), without(ragged_batch(), "labels")
    batch |= dict.fromkeys(["start_positions", "end_positions"], integers([[3], [9], [500], [-1]], torch.int64))
    assert_same_step(stock, ours, batch, batch | {"skip_padding": True})
