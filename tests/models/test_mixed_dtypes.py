"""Models whose parameters are not all of one dtype, as quantisation and LoRA recipes leave them."""

import re

import pytest
import torch
import transformers

from tests.helpers.heads import labelled
from tests.helpers.support import (
    FAMILIES,
    assert_within_tolerance,
    ragged_batch,
    shares_in_low_precision,
    tiny_stock,
    with_ours,
)


def check(family, dtype, kept, autocast_dtype=None):
    """Everything is in `dtype`, but for the modules whose class's name matches `kept`, which stay in fp32."""
    kind = getattr(transformers, f"{family}ForMaskedLM")
    stock = tiny_stock(kind).to(dtype)
    for module in stock.modules():
        if re.search(kept, type(module).__name__) and not list(module.children()):
            module.float()
    batch = labelled(kind, ragged_batch())
    assert_within_tolerance(shares_in_low_precision(*with_ours(stock), batch, autocast_dtype))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "EuroBert"])  # There stock raises.
def test_bf16_weights_with_fp32_norms(family):
    check(family, torch.bfloat16, "Norm")


@pytest.mark.parametrize("kept", ["Norm", "Norm|Embedding", "Norm|Linear"])
@pytest.mark.parametrize("family", ["Bert", "ModernBert", "EuroBert", "Albert", "Esm", "DebertaV2"])
def test_any_mix_under_autocast(family, kept):
    check(family, torch.bfloat16, kept, torch.bfloat16)


@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
def test_fp16_weights_with_fp32_norms_on_each_backend(family, backend):
    check(family, torch.float16, "Norm")
