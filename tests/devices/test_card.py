"""What only a card can show: streams, devices, assertions, repeatability and BERT-base at full size."""

import pytest
import torch
import transformers

import mlmfast
from mlmfast.kernels import native
from tests.helpers.heads import labelled
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    assert_same_gradients,
    assert_same_step,
    assert_within_tolerance,
    gradients,
    loss_after_backward,
    ragged_batch,
    run_python,
    shares_in_low_precision,
    tiny_stock,
    too_large_to_emulate,
    with_ours,
)

pytestmark = pytest.mark.gpu


def base_batch(lengths):
    mask = (torch.arange(512) < torch.tensor(lengths)[:, None]).to(DEVICE)
    ids = torch.randint(1000, 30522, mask.shape, device=DEVICE) * mask
    masked = mlmfast.MaskSampler(30522, 103, [0])(ids, mask, step=0)
    return {"input_ids": masked.input_ids, "attention_mask": mask, "labels": masked.labels}


def bert_base(**changes):
    with DEVICE:
        return transformers.BertForMaskedLM(transformers.BertConfig(**changes)).train()


def autocast_step(model, batch):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()


@too_large_to_emulate
def test_bert_base_matches_stock_in_fp32_and_under_autocast(launched):
    (stock, ours), batch = (
        with_ours(bert_base(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)),
        base_batch([512, 300, 77, 129]),
    )
    assert_same_step(stock, ours, batch)
    assert launched["attention_forward"] == 12
    assert_within_tolerance(shares_in_low_precision(stock, ours, batch, torch.bfloat16))


@too_large_to_emulate
def test_a_step_with_dropout_repeats_bit_for_bit():
    ours, batch, runs = mlmfast.optimize(bert_base(num_hidden_layers=3)), base_batch([512] * 12 + [300, 77, 129, 1]), []
    for _ in range(4):
        torch.manual_seed(1)
        autocast_step(ours, batch)
        runs.append(torch.cat([gradient.flatten() for gradient in gradients(ours).values()]))
    assert all(torch.equal(run, runs[0]) for run in runs[1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_a_step_in_bf16_through_our_kernels(family, launched):
    kind = getattr(transformers, f"{family}ForMaskedLM")
    batch = labelled(kind, ragged_batch())
    assert_within_tolerance(shares_in_low_precision(*with_ours(tiny_stock(kind)), batch, torch.bfloat16))
    assert launched["attention_forward"] and launched["attention_key_gradient"] and launched["cross_entropy"]


@pytest.mark.short
def test_work_goes_to_the_current_stream():
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    loss_after_backward(stock, batch)
    loss_after_backward(ours, batch)
    late = {name: torch.zeros_like(value) for name, value in batch.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A launch on any other stream would run now, and see zeros.
        for name, value in batch.items():
            late[name].copy_(value)
        loss_after_backward(ours, late)
    torch.cuda.synchronize()
    assert_same_gradients(ours, stock)


@pytest.mark.short
@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_model_runs_where_its_tensors_are(device, launched):
    if device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    assert_same_step(*with_ours(tiny_stock().to(device)), {name: x.to(device) for name, x in ragged_batch().items()})
    assert bool(launched["attention_forward"]) == (device != "cpu")
    assert torch.cuda.current_device() == 0


@pytest.mark.short
def test_a_build_without_nvcc_gives_the_same_results_and_says_so(monkeypatch):
    (stock, ours), batch, sampler = with_ours(tiny_stock()), ragged_batch(), mlmfast.MaskSampler(97, 1, [0])
    expected = sampler(batch["input_ids"], step=3)
    monkeypatch.setattr(native, "device_obstacle", lambda index: "it was built without nvcc")
    native._warn_of_host_jobs.cache_clear()
    with pytest.warns(UserWarning, match="built without nvcc"):
        masked = sampler(batch["input_ids"], step=3)
        loss_after_backward(ours, batch)
    assert torch.equal(masked.input_ids, expected.input_ids)
    loss_after_backward(stock, batch)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("mlmfast.MaskSampler(10, 1, [0])(ids, step=0)", "input_ids holds 12, outside 0 to 9"),
        ("loss(x, torch.ones(9, 16).cuda(), ids, max_labels=3)", "labels holds 12, outside 0 to 8"),
        ("loss(x, torch.ones(20, 16).cuda(), ids, max_labels=2)", "the number of labels is 3, outside 0 to 2"),
        ("mlmfast.ops.attention(*[x[:, None]] * 3, ids, ids, 12, 12)", "holds 12, outside 0 to 3"),
    ],
)
def test_a_call_that_reads_nothing_back_reports_bad_input_by_an_assertion(call, message):
    setup = "import torch, mlmfast; loss = mlmfast.ops.masked_linear_cross_entropy"
    tensors = "ids, x = torch.tensor([0, 2, 12]).cuda(), torch.ones(3, 16).cuda()"
    result = run_python("-c", f"{setup}; {tensors}; {call}; torch.cuda.synchronize()")
    assert result.returncode != 0
    assert message in result.stdout
    assert "device-side assert" in result.stderr
