"""In 16 bits only the layers' products are narrow, and in int8 the outlier channels are not."""

import numpy as np
import pytest
import torch
import transformers

import mlmfast
from mlmfast import Encoder
from mlmfast.kernels.cpu_backend.outliers import outlier_channels
from mlmfast.kernels.cpu_backend.prepared_weights import prepared_product, prepared_weight
from tests.helpers import corpora
from tests.helpers.support import tiny_stock

TEXTS = [f"{first} {second} ." for first in corpora.STEMS[:10] for second in corpora.STEMS[10:20]]


@pytest.fixture(params=[False, True], ids=["our product", "torch's"])
def either_product(request, monkeypatch):
    monkeypatch.setattr("mlmfast.kernels.processor.has_bf16_matrix_unit", lambda: request.param)


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "DebertaV2"])
def test_a_rerankers_scores_stay_distinct_in_bf16(tmp_path, either_product, family):
    model = corpora.checkpoint(tmp_path, getattr(transformers, f"{family}ForSequenceClassification"), num_labels=1)
    exact, narrow = (Encoder.from_pretrained(model, dtype=dtype).predict(TEXTS) for dtype in (None, torch.bfloat16))
    assert mlmfast.predict(model, [{"text": text} for text in TEXTS], precision="bf16") == narrow != exact
    assert len({answer["score"] for answer in narrow}) == len(TEXTS)


def test_a_masks_candidates_stay_distinct_in_bf16(tmp_path, either_product):
    (candidates,) = Encoder.from_pretrained(corpora.checkpoint(tmp_path), dtype=torch.bfloat16).fill("[MASK]", top_k=49)
    steps = np.diff(np.log([own.score for own in candidates])) * 2**10
    assert len(set(steps)) == 48 and np.abs(steps - steps.round()).mean() > 0.1


@pytest.mark.host
@pytest.mark.parametrize("pooling", ["max", "mean", "cls"])
def test_spare_rows_reach_no_pooling(tmp_path, monkeypatch, pooling):
    encoder = Encoder.from_pretrained(corpora.checkpoint(tmp_path, hidden_act="relu"), device="cpu")
    expected = [encoder.embed(TEXTS[:3], pooling=pooling, layers=[layer]) for layer in (-2, -1)]
    monkeypatch.setattr("mlmfast.models.engine.planning.usual_row_count", lambda count, dtype: count + 3)
    found = [encoder.embed(TEXTS[:3], pooling=pooling, layers=[layer]) for layer in (-2, -1)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.host
def test_only_a_model_with_large_outliers_pays_for_them():
    def product(size):
        weight, sample = torch.randn(64, 96), torch.randn(50, 96)
        sample[:, 7] *= size
        weight[:, 60] *= size
        return weight, sample

    assert [own.tolist() for own in outlier_channels([product(1), product(5)])] == [[], []]
    assert [own.tolist() for own in outlier_channels([product(1), product(5), product(40)])] == [[], [7, 60], [7, 60]]


@pytest.mark.host
def test_the_bias_makes_up_for_the_weights_rounding_at_the_usual_input():
    weight, usual = torch.randn(64, 96), torch.randint(256, (96,)).float()
    usual[:2] = torch.tensor([0, 255])  # So its own bytes are exact.
    errors = [
        (prepared_product(usual[None], prepared_weight(weight, None, torch.int8, None, given)) - weight @ usual).norm()
        for given in (usual, None)
    ]
    assert errors[0] < errors[1] / 100


@pytest.mark.host
def test_outliers_do_not_raise_a_models_error_in_int8(tmp_path):
    """A large channel in every norm's output, which the next layers hardly read, as trained encoders have."""
    errors = []
    for size in (0, 200):
        torch.manual_seed(0)
        stock = tiny_stock(transformers.ModernBertModel, vocab_size=len(corpora.VOCABULARY), norm_bias=True)
        for layer in stock.layers:
            layer.mlp_norm.bias.data[5] = size
            layer.mlp.Wi.weight.data[:, 5] = 0
        stock.save_pretrained(model := corpora.checkpoint(tmp_path / str(size)))
        exact, rounded = (
            Encoder.from_pretrained(model, device="cpu", dtype=own).embed(TEXTS) for own in (None, torch.int8)
        )
        errors.append(np.linalg.norm(rounded - exact))
    assert errors[1] < 1.2 * errors[0]
