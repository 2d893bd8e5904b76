"""Real checkpoints on real text."""

import copy

import pytest
import torch
import transformers

import mlmfast
from mlmfast.reference.tolerance import share_of_tolerance
from mlmfast.tasks.demo import paragraphs
from tests.support import (
    DEVICE,
    assert_same_output,
    assert_same_step,
    assert_within_tolerance,
    gradients,
    load_pretrained,
    loss_after_backward,
    with_ours,
)

EVERY_KERNEL = {
    *("sample", "pack", "embeddings", "sum_runs", "add_carries", "gather_rows", "column_sum", "cross_entropy"),
    *("attention_forward", "attention_query_gradient", "attention_key_gradient"),
    *("residual_norm", "norm_backward", "bias_gelu", "bias_gelu_backward"),
}


def masked_text(tokenizer, step=0, rows=4, max_length=96):
    texts = paragraphs()[step * rows : (step + 1) * rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt").to(DEVICE)
    masked = mlmfast.MaskSampler.from_tokenizer(tokenizer)(batch.input_ids, batch.attention_mask, step=step)
    return {**batch, "input_ids": masked.input_ids, "labels": masked.labels}


def assert_loads_in_plain_transformers(model, folder):
    model.save_pretrained(folder)
    loaded, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert type(loaded) is transformers.BertForMaskedLM
    assert all(torch.equal(value.to(DEVICE), model.state_dict()[name]) for name, value in loaded.state_dict().items())


def test_bert_base_matches_stock_and_saves_a_plain_checkpoint(tmp_path):
    stock, tokenizer = load_pretrained("google-bert/bert-base-uncased")
    stock, ours = with_ours(stock.train())
    batch = masked_text(tokenizer)
    assert len(set(batch["attention_mask"].sum(1).tolist())) > 2
    assert_same_step(stock, ours, batch)
    assert_loads_in_plain_transformers(ours, tmp_path)


def test_a_small_bert_matches_stock_through_every_kernel(small_checkpoint, triton_backend, launched, tmp_path):
    stock, ours = with_ours(copy.deepcopy(small_checkpoint[0]).train())
    assert_same_step(stock, ours, masked_text(small_checkpoint[1]))
    assert set(launched) == EVERY_KERNEL
    assert_loads_in_plain_transformers(ours, tmp_path)


def test_each_gradient_under_autocast_errs_no_more_than_stocks(small_checkpoint, backend):
    stock, ours = with_ours(copy.deepcopy(small_checkpoint[0]).train())
    exact, batch = copy.deepcopy(stock).double(), masked_text(small_checkpoint[1])
    loss_after_backward(exact, batch)
    for model in (stock, ours):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
    versions = [gradients(model) for model in (ours, stock, exact)]
    assert_within_tolerance(
        {name: share_of_tolerance(*(own[name] for own in versions), gradient=True) for name in versions[0]}
    )


def test_thirty_optimiser_steps_follow_stocks_loss_curve(small_checkpoint, backend):
    batches = [masked_text(small_checkpoint[1], step % 10, rows=2, max_length=24) for step in range(30)]
    curves = []
    for model in with_ours(copy.deepcopy(small_checkpoint[0]).train()):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), []
        for batch in batches:
            losses.append(loss_after_backward(model, batch).detach())
            optimizer.step()
        curves.append(torch.stack(losses))
    assert_same_output(curves[1], curves[0])
    assert curves[1][-10:].mean() < 0.7 * curves[1][:10].mean()


@pytest.mark.host
def test_the_demos_text_has_no_repeats():
    assert len(set(paragraphs())) == len(paragraphs()) > 1000
