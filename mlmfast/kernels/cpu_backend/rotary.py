"""The launcher of csrc/cpu/rotary.h."""

from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.interface import Rotation
from mlmfast.kernels.opaque import opaque


@opaque
def rotate_(vectors: Tensor, *, rotation: Rotation, heads: int, back: bool) -> None:
    rows, all_heads, head_dim = vectors.shape
    matrix = vectors.view(rows, all_heads * head_dim)
    calls.run("rotate", rotation._asdict(), {"vectors": matrix}, heads=heads, head_dim=head_dim, back=back)
