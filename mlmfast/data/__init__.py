"""From users' files to packed batches."""

from functools import partial

from mlmfast import aliases

__getattr__ = partial(aliases.from_same_package, __name__)  # such as `from mlmfast.data import DataCollator`
