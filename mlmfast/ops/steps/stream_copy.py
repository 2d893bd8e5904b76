"""The 16-bit copy of an fp32 residual stream, on its way from the norm that wrote it to the products that read it."""

import torch
from torch import Tensor

from mlmfast.kernels.memory import cast


class StreamCopy:
    """It stands in for a cast, so it has no gradient of its own, and it serves only the very tensor that it came from.

    An edit through `.data`, or in inference mode, leaves no trace here. So whoever lets code that is not ours see the
    stream must `forget` the copy first.
    """

    def __init__(self) -> None:
        self._stream: Tensor | None = None
        self._copy: Tensor | None = None
        self._version = 0

    def keep(self, stream: Tensor, copy: Tensor | None) -> None:
        if copy is None:
            self.forget()
        else:
            self._stream, self._copy, self._version = stream, copy, _version_of(stream)

    def forget(self) -> None:
        self._stream, self._copy = None, None

    def cast(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """The values in `dtype`, without a pass over memory if they are the stream and it has not changed."""
        if self._copy is None or self._copy.dtype != dtype:
            return cast(values, dtype)
        is_current = values is self._stream and _version_of(values) == self._version
        return self._copy if is_current else cast(values, dtype)


def copy_dtype(stream_dtype: torch.dtype, product_dtype: torch.dtype) -> torch.dtype | None:
    """What to ask a norm for: None unless the products are narrower than the stream."""
    return product_dtype if product_dtype.itemsize < stream_dtype.itemsize else None


def _version_of(tensor: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version
