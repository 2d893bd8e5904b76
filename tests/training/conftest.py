"""A short run of `train` on a tiny checkpoint."""

import pytest

from tests.helpers import corpora
from tests.helpers.runs import DROPOUT


@pytest.fixture
def options(tmp_path):
    given = {"model": corpora.checkpoint(tmp_path / "model", **DROPOUT), "data": corpora.corpus(tmp_path / "a.txt")}
    sizes = {"steps": 8, "batch_tokens": 160, "max_length": 32, "log_every": 2}
    return given | sizes | {"output": tmp_path / "out", "lr": 1e-3, "precision": "fp32"}


@pytest.fixture
def held_out(tmp_path):
    return corpora.other_corpus(tmp_path)
