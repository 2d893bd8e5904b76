"""`finetune` and `Encoder` replay CUDA graphs over a few rounded shapes."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

import mlmfast
from mlmfast import Encoder, graphs
from mlmfast.graphs import Graphs, rounded_length, rounded_rows
from mlmfast.models.owned import graphed
from mlmfast.readers.records import Record
from tests.helpers import corpora
from tests.helpers.corpora import metrics
from tests.helpers.support import FAMILIES

TEXTS = [sentences[0] for sentences in corpora.documents(12)]


def labelled(task):
    texts = [sentences[0].split() for sentences in corpora.documents(60)]
    if task == "tag":
        return [{"tokens": words, "tags": ["B-X" if word < "d" else "O" for word in words]} for words in texts]
    return [{"text": " ".join(words), "label": "early" if words[0] < "d" else "late"} for words in texts]


@pytest.fixture
def replays():
    graph = torch.cuda.CUDAGraph
    with patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        yield replay


@pytest.mark.host
def test_rounding_gives_few_shapes_and_wastes_little():
    counts = {rows: rounded_rows(rows) for rows in range(1, 4097)}
    assert all(rows <= count <= max(rows + 63, rows * 9 / 8) for rows, count in counts.items())
    assert len(set(counts.values())) == 32
    assert [rounded_length(longest) for longest in (1, 32, 33, 129, 512, 513, 4096)] == [
        32,
        32,
        128,
        512,
        512,
        1024,
        4096,
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("family", [pytest.param("Bert", marks=pytest.mark.short), *FAMILIES[1:]])
@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_a_replayed_embedding_is_one_graph_and_the_eager_result(
    family, pooling, tmp_path, replays, launched, monkeypatch
):
    model = corpora.checkpoint(tmp_path, getattr(transformers, f"{family}ForMaskedLM"))
    encoder, batches = Encoder.from_pretrained(model, device="cuda"), [TEXTS[:3], TEXTS[3:5], TEXTS[5:8]]
    first = encoder.embed(batches[0], pooling=pooling)
    assert np.array_equal(encoder.embed(batches[0], pooling=pooling), first)
    launched.clear()
    replayed = [encoder.embed(texts, pooling=pooling) for texts in batches[1:]]
    assert replays.call_count == 3 and not +launched
    monkeypatch.setattr(graphed, "_MOST_ROWS", 0)
    for texts, vectors in zip(batches[1:], replayed, strict=True):
        np.testing.assert_allclose(vectors, encoder.embed(texts, pooling=pooling), atol=1e-5)
    assert replays.call_count == 3


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Bert", "ModernBert", "DebertaV2"])
@pytest.mark.parametrize("head", ["Sequence", "Token"])
def test_replayed_answers_are_the_cpus(family, head, tmp_path, replays):
    model = corpora.checkpoint(tmp_path, getattr(transformers, f"{family}For{head}Classification"))
    on_cpu, on_card = (Encoder.from_pretrained(model, device=device)._learner() for device in ("cpu", "cuda"))
    for texts in (TEXTS[:3], TEXTS[3:5], TEXTS[5:8]):
        examples = on_cpu.examples([Record(f"text {index}", text) for index, text in enumerate(texts)])
        for found, expected in zip(on_card.logits(examples), on_cpu.logits(examples), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)
    assert replays.call_count == 2


@pytest.mark.gpu
@pytest.mark.short
def test_several_threads_share_the_graphs_of_an_encoder(tmp_path, replays):
    encoder = Encoder.from_pretrained(corpora.checkpoint(tmp_path), device="cuda")
    expected = [encoder.embed(text) for text in TEXTS]
    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(encoder.embed, TEXTS)), expected)
    assert replays.call_count == 2 * len(TEXTS) - 1


@pytest.mark.gpu
@pytest.mark.short
def test_a_thread_captures_only_after_it_has_run_once_and_so_after_a_clear():
    kept, inputs = Graphs(torch.device("cuda", 0)), [torch.ones(3, device="cuda")]

    def is_captured_by_a_call():
        kept.run(None, lambda given: [given[0] + 1], inputs)
        return len(kept) == 1

    assert not is_captured_by_a_call()
    with ThreadPoolExecutor(1) as pool:
        assert [pool.submit(is_captured_by_a_call).result() for _ in range(2)] == [False, True]
    kept.clear()
    assert [is_captured_by_a_call() for _ in range(2)] == [False, True]


@pytest.mark.gpu
@pytest.mark.short
@pytest.mark.parametrize("limit", [("_MOST_GRAPHS", 2), ("_MOST_RESULT_BYTES", 2 * 4 * 16)], ids=["count", "bytes"])
def test_graphs_share_a_pool_and_the_oldest_are_dropped(limit, monkeypatch):
    monkeypatch.setattr(graphs, *limit)
    kept, results = Graphs(torch.device("cuda", 0)), []
    for number, size in enumerate([14, 14, 15, 15, 16, 16, 14, 16, 15]):
        (result,) = kept.run(
            None, lambda inputs: [(inputs[0] + 1) * 2], [torch.full((size,), float(number), device="cuda")]
        )
        results.append(result)
    assert [set(result.tolist()) for result in results] == [{2.0 * (number + 1)} for number in range(9)]
    assert len(kept) == 2 and len({own.graph.pool() for own in kept._graphs.values()}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("task", [pytest.param("classify", marks=pytest.mark.short), "tag"])
def test_finetune_replays_one_graph_a_step_and_ends_where_eager_steps_do(task, tmp_path, replays):
    options = {"task": task, "steps": 8, "batch_size": 4, "dropout": 0, "log_every": 1, "precision": "fp32", "lr": 1e-3}
    model = corpora.checkpoint(tmp_path / "model")
    for name, graph in (("eager", False), ("graphed", True)):
        mlmfast.finetune(model, labelled(task), tmp_path / name, device="cuda", graph=graph, **options)
    assert 5 <= replays.call_count < 8
    losses = ([loss for _, loss in metrics(tmp_path / name, "loss")] for name in ("eager", "graphed"))
    assert next(losses) == pytest.approx(next(losses), abs=1e-5)


@pytest.mark.gpu
def test_train_with_a_batch_size_replays_graphs_and_has_the_eager_losses(tmp_path, replays):
    options = {"steps": 8, "batch_size": 3, "max_length": 40, "dropout": 0, "log_every": 1, "precision": "fp32"}
    model, data = corpora.checkpoint(tmp_path / "model"), corpora.corpus(tmp_path / "a.txt")
    for name, graph in (("eager", False), ("graphed", True)):
        mlmfast.train(model, data, tmp_path / name, device="cuda", graph=graph, **options)
    assert 5 <= replays.call_count < 8
    losses = ([loss for _, loss in metrics(tmp_path / name, "loss")] for name in ("eager", "graphed"))
    assert next(losses) == pytest.approx(next(losses), abs=1e-5)
