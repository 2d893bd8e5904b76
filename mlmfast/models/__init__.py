"""Packed encoders over the parameters and module trees of transformers' models: families, their engine, and loading.

Users' pickles name the modules at this level, so they stay here.
"""

from functools import partial
from typing import TYPE_CHECKING

from mlmfast import aliases

if not TYPE_CHECKING:  # transformers has a package of this name too.
    __getattr__ = partial(aliases.from_same_package, __name__)
