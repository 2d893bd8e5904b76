"""fp32 attention on the tensor cores: three TF32 products, or one where torch's own setting allows it."""

import pytest
import torch

from benchmarks.step_counts import recorded_launches
from benchmarks.workloads import workload
from mlmfast import ops
from tests.helpers.support import DEVICE, integers


@pytest.fixture
def products():
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.host
@pytest.mark.parametrize(("setting", "precision"), [("none", "tf32x3"), ("ieee", "tf32x3"), ("tf32", "tf32")])
def test_only_torchs_setting_allows_a_single_tf32_product(setting, precision, products):
    products.fp32_precision = setting
    with recorded_launches() as launches:
        workload("attention_distance_gradient/fp32/bias", torch.device("meta"))()
    assert [own.constants["PRECISION"] for own in launches] == [precision] * 4


@pytest.mark.gpu
def test_splitting_a_factor_neither_makes_a_nan_of_an_infinity_nor_hides_one(triton_backend):
    q, k, v = torch.randn(3, 40, 1, 64, device=DEVICE)
    v[3, 0, 5], v[4, 0, 6], v[5, 0, 7] = torch.inf, -torch.inf, torch.nan
    k[30, 0, 0] = torch.nan
    boundaries = integers([0, 20, 40])
    first, second = ops.attention(q, k, v, boundaries, boundaries, 20, 20)[:, 0].split(20)
    assert first[:, 5].isposinf().all() and first[:, 6].isneginf().all() and first[:, 7].isnan().all()
    assert first[:, :5].isfinite().all() and first[:, 8:].isfinite().all()
    assert second.isnan().all()
