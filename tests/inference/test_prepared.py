"""Layers that are prepared once for inference: their product, int8, and every family through one native program."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

import mlmfast
from mlmfast import Encoder
from mlmfast.errors import UsageError
from mlmfast.kernels.cpu_backend.prepared_weights import DTYPES, prepared_product, prepared_weight
from mlmfast.models.engine.planning import Reads
from mlmfast.models.owned.model import PackedTexts
from mlmfast.models.owned.preparation import prepare_for_inference
from mlmfast.reference.tolerance import output_share
from mlmfast.selfcheck.product_proofs import prove_prepared_product
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.guards import guard_bands
from tests.helpers.support import FAMILIES, assert_within_tolerance, on_threads, ragged_batch, tiny_stock, without

pytestmark = pytest.mark.host
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
TEXTS = [" ".join(sentences[:3]) for sentences in corpora.documents(30)]


@pytest.fixture(autouse=True)
def bf16_is_ours_on_every_processor(monkeypatch):
    monkeypatch.setattr("mlmfast.kernels.processor.has_bf16_matrix_unit", lambda: False)


@pytest.fixture
def model(tmp_path):
    return corpora.checkpoint(tmp_path / "model")


def prepared(stock, dtype=torch.float32):
    return prepare_for_inference(mlmfast.optimize(copy.deepcopy(stock)), dtype)


@each_dtype
@pytest.mark.parametrize("may_use_dot", [True, False], ids=["dot", "plain"])
@pytest.mark.parametrize("shape", [(1, 26, 5), (7, 312, 65), (197, 26, 130), (11, 1543, 64), (101, 1000, 70)], ids=str)
def test_the_product(instruction_set, dtype, may_use_dot, shape):
    with guard_bands():
        assert_within_tolerance(on_threads(3, lambda: prove_prepared_product(dtype, *shape, may_use_dot)))


@pytest.mark.parametrize("may_use_dot", [True, False], ids=["dot", "plain"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_bytes_do_not_saturate(instruction_set, may_use_dot, sign):
    """Each weight becomes 64 where it stands for 63.5, and every value 255."""
    weight = prepared_weight(torch.full((1, 64), sign * 63.5), None, torch.int8)
    assert prepared_product(torch.full((1, 64), 255.0), weight, may_use_dot=may_use_dot).item() == sign * 64 * 64 * 255


def test_gelu_in_bf16_is_within_its_stated_error_for_every_number(instruction_set):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)[:, None]
    found = prepared_product(x, prepared_weight(torch.ones(1, 1), None, x.dtype), function="gelu", dtype=x.dtype)
    exact, finite = torch.nn.functional.gelu(x.double()), x.abs() < 1e38
    assert ((found - exact).abs() <= 4.7e-5 + exact.abs() * 2**-8)[finite].all()
    assert not found[finite & (x < -4.5)].any() and found[x.isnan()].isnan().all()


def test_int8_keeps_zeros_and_passes_on_what_is_not_finite(instruction_set):
    values = torch.tensor([[0.0, 0, 0], [1, torch.nan, 2], [1, -torch.inf, 2], [1e-44, 0, 0]])
    result = prepared_product(values, prepared_weight(torch.eye(2, 3) * torch.tensor([[1], [0]]), None, torch.int8))
    assert result.isnan().all(1).tolist() == [False, True, True, False]
    assert not result[[0, 3]].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_stock_in_one_call(instruction_set, family, launched):
    stock = tiny_stock(getattr(transformers, f"{family}ForMaskedLM")).cpu().eval()
    batch = {name: value.cpu() for name, value in without(ragged_batch((40, 5, 1, 12)), "token_type_ids").items()}
    ours, real, labels = prepared(stock), batch["attention_mask"].bool(), batch.pop("labels")
    texts = PackedTexts(batch["input_ids"][real][None], None, torch.tensor([0, 40, 45, 46, 58]).int(), 40)
    with torch.inference_mode():
        expected = stock.base_model(**batch, output_hidden_states=True)
        launched.clear()
        with guard_bands():
            (last,) = ours.layer_rows(texts, [-1])
            assert launched["cpu::program"] == 1 and launched["cpu::attention"] == ours.layer_count
            assert launched["cpu::prepared_product"] >= 4 * ours.layer_count
            states = ours.layer_rows(texts, range(ours.layer_count + 1))
            _, selected = ours.encode(texts, Reads(labels[real][None], stock.config.vocab_size))
    assert output_share(last, expected.last_hidden_state[real]) <= 1
    assert output_share(selected.rows, expected.last_hidden_state[labels != -100]) <= 1
    assert all(output_share(a, b[real]) <= 1 for a, b in zip(states, expected.hidden_states, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-8), (torch.int8, 2**-6)], ids=["bf16", "int8"])
def test_each_family_in_fewer_bits_errs_by_a_few_of_their_steps(tmp_path, family, dtype, step):
    model = corpora.checkpoint(tmp_path, getattr(transformers, f"{family}ForMaskedLM"))
    exact, rounded = (Encoder.from_pretrained(model, device="cpu", dtype=kind).embed(TEXTS) for kind in (None, dtype))
    assert step / 20 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 2 * step


@each_dtype
def test_a_vector_depends_on_neither_its_batch_nor_the_threads(instruction_set, model, dtype):
    encoder = Encoder.from_pretrained(model, device="cpu", dtype=dtype)
    together = on_threads(3, lambda: encoder.embed(TEXTS))
    assert np.array_equal(together, on_threads(1, lambda: np.concatenate([encoder.embed(text) for text in TEXTS])))


@each_dtype
def test_several_threads_share_an_encoder(model, dtype):
    encoder = Encoder.from_pretrained(model, device="cpu", dtype=dtype)
    with ThreadPoolExecutor(4) as pool:
        vectors = np.concatenate(list(pool.map(encoder.embed, TEXTS * 4)))
    assert np.array_equal(vectors, encoder.embed(TEXTS * 4))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16], ids=str)
def test_an_encoder_can_be_sent_to_another_process(model, dtype):
    encoder = Encoder.from_pretrained(model, device="cpu", dtype=dtype)
    expected = encoder.embed(TEXTS)
    received = pickle.loads(ForkingPickler.dumps(encoder))  # It moves each tensor that it meets into shared memory.
    reused = [torch.full((2**size,), torch.nan) for size in range(5, 15) for _ in range(50)]
    assert reused and np.array_equal(encoder.embed(TEXTS), expected)
    del encoder
    assert np.array_equal(received.embed(TEXTS), expected)


def test_the_weights_are_held_once_and_the_checkpoint_is_untouched(model, tmp_path, capsys):
    before = {path: path.read_bytes() for path in Path(model).iterdir()}
    layer = Encoder.from_pretrained(model, device="cpu")._model.module.bert.encoder.layer[0]
    assert all(parameter.ndim == 1 for parameter in layer.parameters())
    (source := tmp_path / "a.txt").write_text("\n".join(TEXTS))
    command(capsys, "embed", model=model, input=source, output=tmp_path / "a.npy", precision="int8", device="cpu")
    expected = Encoder.from_pretrained(model, device="cpu", dtype=torch.int8).embed(TEXTS)
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected)
    assert before == {path: path.read_bytes() for path in Path(model).iterdir()}


@pytest.mark.parametrize("family", ["Bert", "EuroBert", "DebertaV2"])
def test_on_a_card_no_call_casts_or_joins_a_weight(family, triton_backend, launched, monkeypatch):
    from mlmfast.kernels import triton_backend as kernels

    monkeypatch.setattr(kernels, "cast_and_join", copies := Mock(wraps=kernels.cast_and_join))
    stock = tiny_stock(getattr(transformers, f"{family}ForMaskedLM")).eval()
    ours, ids = prepared(stock), ragged_batch((9,))["input_ids"]
    texts = PackedTexts(ids, None, ids.new_tensor([0, 9]).int(), 9)
    with torch.inference_mode():
        _, encoded = ours.encode(texts, Reads())
        assert output_share(encoded.rows, stock.base_model(ids).last_hidden_state[0]) <= 1
        assert launched["attention_forward"] == 2 and not copies.called
        mlmfast.optimize(stock).base_model(ids)
        assert copies.called


def test_every_command_that_only_runs_a_model_takes_int8(model, tmp_path, capsys, launched):
    options = {"model": model, "precision": "int8", "device": "cpu"}
    assert command(capsys, "fill", "ba [MASK]", **options)
    assert "loss" in command(capsys, "evaluate", data=corpora.corpus(tmp_path / "a.txt"), **options)
    assert launched["cpu::prepared_product"] >= 2 * launched["cpu::attention"] > 0


def test_where_int8_is_refused(model, tmp_path, capsys, monkeypatch):
    data = corpora.corpus(tmp_path / "a.txt")
    for words, options in [(["train"], {"model": model, "data": data, "output": tmp_path / "out"}), (["demo"], {})]:
        assert "int8 is for inference" in command(capsys, *words, **options, precision="int8", code=2)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UsageError, match="int8 cannot be used, because it runs only on a CPU, and the device is meta"):
        Encoder.from_pretrained(model, device="meta", dtype=torch.int8)
    with_relu = corpora.checkpoint(tmp_path / "relu", hidden_act="relu")
    assert Encoder.from_pretrained(with_relu).embed("ba").shape == (1, 48)
    with pytest.raises(UsageError, match="whose activation is GELU or SiLU"):
        Encoder.from_pretrained(with_relu, device="cpu", dtype=torch.int8)
    monkeypatch.setenv("MLMFAST_BACKEND", "torch")
    with pytest.raises(UsageError, match="it needs the CPU kernels"):
        Encoder.from_pretrained(model, device="cpu", dtype=torch.int8)
