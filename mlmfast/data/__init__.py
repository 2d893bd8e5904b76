"""From users' files to packed batches."""

from functools import partial
from typing import TYPE_CHECKING

from mlmfast import aliases

if not TYPE_CHECKING:  # transformers has a package of this name too.
    __getattr__ = partial(aliases.from_same_package, __name__)
