"""Optimised models inside transformers' Trainer, with and without PEFT."""

import copy

import peft
import pytest
import torch
import transformers

import mlmfast
from mlmfast.reference.tolerance import gradient_shares
from tests.helpers.support import (
    DEVICE,
    assert_same_output,
    assert_same_step,
    assert_within_tolerance,
    gradients,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)
from tests.helpers.trainers import TOKENIZER, examples, masked_rows, train

pytestmark = pytest.mark.filterwarnings("error:mlmfast")


def assert_same_training(ours, stock):
    assert_same_output(ours.losses, stock.losses)
    assert_within_tolerance(gradient_shares(ours.first_gradients, stock.first_gradients))


@pytest.mark.parametrize("kind", [transformers.BertForMaskedLM, transformers.ModernBertForMaskedLM])
def test_four_accumulated_steps_of_one_equal_one_step_of_four(kind, tmp_path, launched):
    (stock, ours), rows = with_ours(tiny_stock(kind)), masked_rows()
    accumulated = train(ours, tmp_path, rows, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    assert_same_training(accumulated, train(stock, tmp_path, rows))
    assert launched["pack"] == 8


def test_training_with_checkpointing_and_evaluation_with_metrics(backend, tmp_path, launched):
    def accuracy(prediction):
        labelled = prediction.label_ids != -100
        return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids)[labelled].mean()}

    rows = masked_rows()
    stock, ours = (
        train(model, tmp_path, rows, metrics=accuracy, gradient_checkpointing=True) for model in with_ours(tiny_stock())
    )
    assert_same_training(ours, stock)
    found, expected = ours.evaluate(), stock.evaluate()
    assert_same_output(torch.tensor(found["eval_loss"]), torch.tensor(expected["eval_loss"]))
    assert found["eval_accuracy"] == expected["eval_accuracy"] > 0
    assert launched["pack"] == 3
    assert launched["attention_forward"] == (2 * 4 + 2 if backend == "triton" else 0)


@pytest.mark.parametrize("boundaries", [True, False])
@pytest.mark.parametrize("kind", [transformers.BertForMaskedLM, transformers.RobertaForMaskedLM])
def test_packed_input(kind, boundaries, tmp_path, launched):
    (stock, ours), rows = with_ours(tiny_stock(kind)), masked_rows()
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    assert_same_training(train(ours, tmp_path, rows, flatten), train(stock, tmp_path, rows))
    assert launched["pack"] == 2


def test_mixed_precision(backend, tmp_path, launched, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # Trainer sets it, and this undoes that afterwards.
    plain, rows, dtypes = with_ours(tiny_stock())[1], masked_rows(), []
    mixed = copy.deepcopy(plain)
    mixed.register_forward_pre_hook(lambda *_: None)  # A hook on the whole model sees stock's shapes.
    mixed.cls.predictions.transform.transform_act_fn = Noting(dtypes)
    losses = train(mixed, tmp_path, rows, bf16=True).losses
    assert dtypes == [torch.bfloat16] * 2
    torch.testing.assert_close(losses.bfloat16(), train(plain, tmp_path, rows).losses.bfloat16())
    assert launched["pack"] == 4


class Noting(torch.nn.GELU):
    def __init__(self, dtypes):
        super().__init__()
        self.dtypes = dtypes

    def forward(self, values):
        self.dtypes.append(values.dtype)
        return super().forward(values)


def test_a_resumed_run_with_dropout_and_our_collator_ends_where_a_whole_one_does(tmp_path, launched):
    whole = with_ours(tiny_stock(vocab_size=100, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1))[1]
    resumed, rows = copy.deepcopy(whole), examples(*range(10, 18))
    options = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2}
    train(whole, tmp_path, rows, mlmfast.MaskingCollator(TOKENIZER), **options)
    train(resumed, tmp_path, rows, mlmfast.MaskingCollator(TOKENIZER), str(tmp_path / "checkpoint-2"), **options)
    assert all(map(torch.equal, resumed.parameters(), whole.parameters()))
    assert launched["pack"] == 4 + 2
    assert type(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "checkpoint-4")) is whole._stock_class


def with_adapters(kind, config, first):
    """Stock and ours with the same adapter weights, none of them zero."""
    models = []
    for model, is_ours in zip([stock := tiny_stock(kind), copy.deepcopy(stock)], (False, True), strict=True):
        torch.manual_seed(1)
        model = peft.get_peft_model(mlmfast.optimize(model) if is_ours and first else model, copy.deepcopy(config))
        models.append((mlmfast.optimize(model) if is_ours else model).to(DEVICE))
    return models


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        (transformers.BertForMaskedLM, ["query", "value", "decoder", "word_embeddings"]),
        (transformers.ModernBertForMaskedLM, ["Wqkv", "Wi", "decoder"]),
    ],
)
def test_lora_gets_stocks_gradients(backend, kind, targets, launched):
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    stock, ours = with_adapters(kind, config, first=backend == "torch")
    assert_same_step(stock, ours, ragged_batch())
    assert_same_step(stock.eval(), ours.eval(), ragged_batch())
    assert any("decoder.lora_A" in name for name in gradients(ours))
    assert launched["pack"] == 2 and bool(launched["attention_forward"]) == (backend == "triton")
    ids = ragged_batch((7, 7))["input_ids"]
    assert_same_output(*(model.merge_and_unload()(ids).logits for model in (ours, stock)))


def test_a_lora_classifier_in_trainer(tmp_path, launched):
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    stock, ours = with_adapters(transformers.RobertaForSequenceClassification, config, first=True)
    rows = [without(row, "labels") | {"label": number % 2} for number, row in enumerate(masked_rows())]
    collator = transformers.DataCollatorWithPadding(TOKENIZER)
    assert_same_training(*(train(model, tmp_path, rows, collator) for model in (ours, stock)))
    assert launched["pack"] == 2


def test_prefix_tuning_gives_what_stock_gives():
    config = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    stock, ours = with_adapters(transformers.BertForSequenceClassification, config, first=True)
    batch = without(ragged_batch(), "labels")
    with pytest.warns(UserWarning, match="with a cache"):
        assert torch.equal(ours(**batch).logits, stock(**batch).logits)
