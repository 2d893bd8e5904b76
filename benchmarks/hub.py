"""For the benchmarks that need a real checkpoint."""

import pytest
import transformers

from mlmfast.errors import first_line


def skip_without(name: str) -> None:
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"could not download {name}: {first_line(error)}")
