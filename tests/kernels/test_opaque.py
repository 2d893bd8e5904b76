"""The custom-op boundary: named tuples in and out, absent members, and results that share memory."""

import pytest
import torch
from torch import Tensor

from mlmfast.kernels.interface import Dropout, Norm, Normed, NormState, Rotation
from mlmfast.kernels.opaque import opaque

pytestmark = pytest.mark.host


@opaque
def scaled(values: Tensor, *, norm: Norm, dropout: Dropout, save: bool, keep_total: bool = False) -> Normed:
    output = values * norm.gain + norm.eps + dropout.site
    return Normed(output, NormState(output, values[:, 0]) if save else None, values if keep_total else None)


@opaque
def turn_(values: Tensor, *, rotation: Rotation) -> None:
    values.mul_(rotation.cos).add_(rotation.sin)


@pytest.mark.parametrize("options", [{"save": False}, {"save": True}, {"save": False, "keep_total": True}])
def test_a_compiled_call_gives_the_eager_result(options):
    def function(values, gain):
        values = values.clone()
        turn_(values, rotation=Rotation(gain, gain + 1))
        return scaled(values, norm=Norm(gain, None, 0.5), dropout=Dropout(site=3), **options)

    torch.compiler.reset()
    inputs = torch.randn(4, 3), torch.randn(3)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    assert isinstance(compiled, Normed) and isinstance(compiled.state, NormState) == options["save"]
    torch.testing.assert_close(compiled, function(*inputs), rtol=0, atol=0)
