"""Embedding and reranking real texts, beside sentence-transformers, ONNX Runtime and OpenVINO.

Every time includes tokenising. Each peer gets its texts sorted by length, at the batch size that a trial finds best.
"""

import functools
import re
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import transformers

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.exported import INPUT_NAMES, Exports, Inputs, Runtime
from benchmarks.hub import skip_without
from benchmarks.rehearsal import sized
from benchmarks.timing import wall_seconds
from mlmfast.cli.demo_run import paragraphs
from mlmfast.labels.labelled import read_labelled
from mlmfast.settings import LabelOptions, Task
from mlmfast.text.backends import backend_of

pytestmark = pytest.mark.filterwarnings("ignore:mlmfast. .* texts were cut")
MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "base": "google-bert/bert-base-uncased",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
_COUNTS = {"sentences": 1000, "paragraphs": 100, "single": 100}  # on a CPU; bert-base gets a fifth
_MAX_LENGTH, _QUERY = 256, "What happened after the war ended?"
_LEAST_PARAGRAPH_WORDS = 30
_PAUSE_SECONDS = 0.2
# Below this mean cosine to fp32, a contender computes something else. Its least cosine is reported.
_AGREEMENT = 0.9
Job = Callable[[list[str]], np.ndarray]  # a row for each text, or one row of scores


class Model(NamedTuple):
    name: str
    is_reranker: bool
    tokenizer: Any

    def encodings(self, texts: list[str]) -> list[Any]:
        return self.tokenizer.encode_batch_fast([(_QUERY, text) for text in texts] if self.is_reranker else texts)

    def load(self, **options: Any) -> Any:
        kind = transformers.AutoModelForSequenceClassification if self.is_reranker else transformers.AutoModel
        return kind.from_pretrained(self.name, **options)


def _padded(encodings: list[Any]) -> Inputs:
    ids, mask, types = np.zeros((3, len(encodings), max(map(len, encodings))), np.int64)
    for row, encoding in enumerate(encodings):
        ids[row, : len(encoding)], types[row, : len(encoding)] = encoding.ids, encoding.type_ids
        mask[row, : len(encoding)] = 1
    return dict(zip(INPUT_NAMES, (ids, mask, types), strict=True))


def _exported_job(model: Model, runtime: Runtime, batch_size: int, texts: list[str]) -> np.ndarray:
    encodings, results = model.encodings(texts), []
    order = sorted(range(len(texts)), key=lambda index: -len(encodings[index]))
    for first in range(0, len(texts), batch_size):
        inputs = _padded([encodings[index] for index in order[first : first + batch_size]])
        output = runtime(inputs)
        if not model.is_reranker:
            sums = (inputs["attention_mask"][:, None].astype(np.float32) @ output)[:, 0]
            output = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        results.append(output.copy())
    rows = np.concatenate(results)[np.argsort(order)]
    return rows.T if model.is_reranker else rows


def _ours(model: Model, device: torch.device, precision: str) -> Job:
    options = {"device": device, "dtype": _DTYPES[precision], "max_length": _MAX_LENGTH}
    encoder = mlmfast.Encoder.from_pretrained(model.name, **options)
    if not model.is_reranker:
        return partial(encoder.embed, normalize=True)
    return lambda texts: np.array([[own.score for own in sorted(encoder.rerank(_QUERY, texts), key=lambda r: r.index)]])


def _sentence_transformers(model: Model, device: torch.device, precision: str) -> Callable[[int], Job]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if precision == "int8":
        raise RuntimeError("its int8 is ONNX Runtime's or OpenVINO's")
    peer = (CrossEncoder if model.is_reranker else SentenceTransformer)(model.name, device=str(device))
    peer.to(_DTYPES[precision]).max_seq_length = _MAX_LENGTH
    if model.is_reranker:
        return lambda size: lambda texts: peer.predict([(_QUERY, text) for text in texts], batch_size=size)[None]
    return lambda size: partial(peer.encode, batch_size=size, normalize_embeddings=True)


def _at_best_size(job_at: Callable[[int], Job], sizes: list[int], texts: list[str], device: torch.device) -> Job:
    """Tried on a run of texts of middling length, which have as little padding as the sorted whole."""
    middle = sorted(texts, key=len)[3 * len(texts) // 8 : 5 * len(texts) // 8]

    def seconds(size: int) -> float:
        return min(wall_seconds(partial(job_at(size), middle), device) for _ in range(2))

    return job_at(min(sizes, key=seconds) if len(sizes) > 1 else sizes[0])


@functools.cache
def _model(key: str) -> Model:
    skip_without(MODELS[key])
    tokenizer = backend_of(transformers.AutoTokenizer.from_pretrained(MODELS[key]))
    assert tokenizer is not None
    tokenizer.enable_truncation(_MAX_LENGTH)
    return Model(MODELS[key], key == "reranker", tokenizer)


@functools.cache
def _exports(key: str, folder: Path) -> Exports:
    model, texts = _model(key), list(islice(paragraphs(), 64))
    samples = [_padded(model.encodings([text[:400], text[:80]])) for text in texts]
    (folder / key).mkdir()
    return Exports(model.load, samples, folder / key)


def _texts(workload: str, labelled_file: Path, paragraph_file: Path | None) -> list[str]:
    if workload != "paragraphs":
        records = read_labelled([labelled_file], LabelOptions(), Task.CLASSIFY).records
        return [text for record in records for text in (record.text, record.pair) if text]
    lines = paragraphs() if paragraph_file is None else paragraph_file.read_text(encoding="utf-8").splitlines()
    return [line.strip() for line in lines if len(line.split()) >= _LEAST_PARAGRAPH_WORDS]


def _seconds_after_a_pause(run: Callable[[], Any], device: torch.device) -> float:
    """A runtime's threads spin for a while after its turn, and would take a core from the next contender."""
    time.sleep(_PAUSE_SECONDS)
    return wall_seconds(run, device)


def _cosines(rows: np.ndarray, exact: np.ndarray) -> np.ndarray:
    return (rows * exact).sum(1) / np.linalg.norm(rows, axis=1) / np.linalg.norm(exact, axis=1)


@pytest.mark.parametrize("workload", _COUNTS)
@pytest.mark.parametrize("precision", _DTYPES)
@pytest.mark.parametrize("key", MODELS)
def test_inference(
    benchmark: Any,
    setup: Setup,
    labelled_file: Path,
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    key: str,
    precision: str,
    workload: str,
) -> None:
    """`single` is one short text in each call."""
    device, on_cpu = setup.device, setup.device.type == "cpu"
    if precision == "int8" and not on_cpu:
        pytest.skip("int8 is for CPUs")
    model, count = _model(key), _COUNTS[workload] // (5 if key == "base" else 1) * (1 if on_cpu else 10)
    count = sized(count, 4)
    everything = _texts(workload, labelled_file, request.config.option.paragraphs)
    texts = everything[:: max(len(everything) // count, 1)][:count]
    sizes = [1] if workload == "single" else [1, 4, 16, 64] if on_cpu else [128, 1024]
    exact, least_cosines = _ours(model, device, "fp32")(texts), {}

    def contender(name: str, job: Job) -> Contender:
        def run() -> np.ndarray:
            if workload != "single":
                return job(texts)
            return np.concatenate([job([text]) for text in texts], axis=int(model.is_reranker))

        cosines = _cosines(run().astype(np.float32), exact)
        assert cosines.mean() > _AGREEMENT, f"its mean cosine to fp32 is {cosines.mean():.3f}"
        least_cosines[name] = cosines.min()
        return Contender(partial(_seconds_after_a_pause, run, device), times_itself=True)

    def exported(runtime_in: Callable[[Exports, str], Runtime]) -> Callable[[int], Job]:
        runtime = runtime_in(_exports(key, tmp_path_factory.getbasetemp()), precision)
        return lambda size: partial(_exported_job, model, runtime, size)

    peers = {"sentence-transformers": partial(_sentence_transformers, model, device, precision)}
    if on_cpu:
        peers |= {
            "ONNX Runtime": partial(exported, Exports.onnx_runtime),
            "OpenVINO": partial(exported, Exports.openvino),
        }

    def peer(name: str) -> Contender:
        return contender(name, _at_best_size(peers[name](), sizes, texts, device))

    contenders = {"mlmfast": lambda: contender("mlmfast", _ours(model, device, precision))}
    contenders |= {name: partial(peer, name) for name in peers if re.search(setup.peers, name)}
    what = "sentences, one at a time" if workload == "single" else workload
    verb = "Reranking" if model.is_reranker else "Embedding"
    title = f"{verb}: {model.name.partition('/')[2]}, {len(texts):,} {what}, {precision}"
    compare(benchmark, setup, title, contenders, tokens=sum(map(len, model.encodings(texts))))
    listed = ", ".join(f"{name} {cosine:.5f}" for name, cosine in least_cosines.items())
    benchmark.extra_info["note"] = f"Least cosine to fp32: {listed}."
