"""Real checkpoints on real text."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import mlmfast
from mlmfast.cli.demo_run import paragraphs
from mlmfast.reference.tolerance import gradient_shares
from tests.helpers.support import (
    DEVICE,
    EVERY_KERNEL,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    assert_within_tolerance,
    fast_path_only,
    gradients,
    load_pretrained,
    loss_after_backward,
    shares_in_low_precision,
    with_ours,
)

pytestmark = pytest.mark.slow
# Human ubiquitin, the B chain of insulin, and glucagon.
PROTEINS = [
    "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG",
    "FVNQHLCGSHLVEALYLVCGERGFFYTPKT",
    "HSQGTFTSDYSKYLDSRRAQDFVQWLMNT",
]


def masked_text(tokenizer, step=0, rows=4, max_length=96):
    texts = paragraphs()[step * rows : (step + 1) * rows]
    if isinstance(tokenizer, transformers.EsmTokenizer):
        texts = PROTEINS[:rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt").to(DEVICE)
    masked = mlmfast.MaskSampler.from_tokenizer(tokenizer)(batch.input_ids, batch.attention_mask, step=step)
    return {**batch, "input_ids": masked.input_ids, "labels": masked.labels}


def assert_loads_in_plain_transformers(model, folder):
    model.save_pretrained(folder)
    loaded, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert type(loaded) is model._stock_class
    assert all(torch.equal(value.to(DEVICE), model.state_dict()[name]) for name, value in loaded.state_dict().items())


def backward_with_an_exact_softmax(stock, batch):
    """torch's fp32 softmax on a CPU loses small terms of a large vocabulary, which moves gradients past the rule."""
    labelled = batch["labels"] != -100
    stock.zero_grad()
    F.cross_entropy(stock(**batch).logits[labelled].double(), batch["labels"][labelled]).backward()


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "answerdotai/ModernBERT-base",
        "sentence-transformers/all-mpnet-base-v2",
        "albert/albert-base-v2",
        "facebook/esm2_t6_8M_UR50D",
    ],
)
def test_each_familys_checkpoint_matches_stock(name, launched):
    stock, tokenizer = load_pretrained(name)
    stock, ours = with_ours(stock.train())

    def stock_agrees_with_itself(batch):
        """On some text fp32 rounding alone moves a base model's gradients past the rule, and stock is no oracle."""
        found = []
        for attention in ("eager", "sdpa" if stock._supports_sdpa else "eager"):
            stock.set_attn_implementation(attention)
            backward_with_an_exact_softmax(stock, batch)
            found.append(gradients(stock))
        return max(gradient_shares(*found).values()) < 0.25

    batch = next(filter(stock_agrees_with_itself, (masked_text(tokenizer, step, rows=3) for step in range(5))))
    real = batch["attention_mask"].bool()
    assert len(set(real.sum(1).tolist())) == 3
    with fast_path_only():
        loss = loss_after_backward(ours, batch)
    assert_same_gradients(ours, stock)
    with torch.no_grad(), fast_path_only():
        expected, output = (model.eval()(**batch) for model in (stock, ours))
    assert_same_output(loss, expected.loss)
    assert_same_output(output.logits[real], expected.logits[real])
    assert launched["pack"] == 2


def test_a_small_bert_matches_stock_through_every_kernel(small_checkpoint, triton_backend, launched, tmp_path):
    stock, ours = with_ours(copy.deepcopy(small_checkpoint[0]).train())
    assert_same_step(stock, ours, masked_text(small_checkpoint[1]))
    assert set(launched) == EVERY_KERNEL
    assert_loads_in_plain_transformers(ours, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "parameters"])
def test_in_low_precision_every_result_errs_like_stocks(small_checkpoint, backend, autocast, dtype):
    stock, ours = with_ours(copy.deepcopy(small_checkpoint[0]).to(torch.float32 if autocast else dtype).train())
    batch = masked_text(small_checkpoint[1], step=1, max_length=48)
    assert_within_tolerance(shares_in_low_precision(stock, ours, batch, dtype if autocast else None))


def test_thirty_optimiser_steps_follow_stocks_loss_curve(small_checkpoint, backend):
    if backend == "triton" and DEVICE.type == "cpu":
        pytest.skip("the interpreter is slow, and the demo's test trains in it")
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
