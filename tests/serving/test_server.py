"""`mlmfast serve` on the loopback, under real clients."""

import base64
import http.client
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings

from mlmfast import Encoder
from mlmfast.errors import UsageError
from mlmfast.serving import app, server, work
from mlmfast.settings import ServeSettings
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.sentence_models import sentence_checkpoint

KEY, TEXTS, LONG = "a-key", ["ba be bi", "ko", "na ne ."], "ba " * 80


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("served"), transformers.BertForSequenceClassification
    names = {
        "embedder": sentence_checkpoint(
            folder / "e", ("Transformer", "Pooling", "Normalize"), pooling_mode_mean_tokens=True
        ),
        "classifier": corpora.checkpoint(folder / "c", kind, num_labels=3),
        "reranker": corpora.checkpoint(folder / "r", kind, num_labels=1),
    }
    return SimpleNamespace(**names)


@contextmanager
def running(*names, key=KEY, **options):
    settings = ServeSettings(model=names, port=0, precision="fp32", **options)
    with server.bound_socket(settings, key) as listener:
        instance, batcher = server.make_server(settings, key)
        listener.listen()
        thread = threading.Thread(target=instance.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            instance.should_exit = True
            thread.join()
            batcher.close()


@pytest.fixture(scope="module")
def port(models):
    with running(*vars(models).values(), max_request_bytes=5000, max_request_texts=8) as number:
        yield number


def send(port, path, body=None, key=KEY):
    """The status, and the JSON or else the text."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"})
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    return response.status, json.loads(text) if "json" in response.getheader("content-type", "") else text


def metric(port, name):
    return float(re.search(rf"^{re.escape(name)} (.*)", send(port, "/metrics")[1], re.MULTILINE)[1])


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_openais_client(port, models):
    client, encoder = (
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY),
        Encoder.from_pretrained(models.embedder),
    )
    assert [own.id for own in client.models.list()] == list(vars(models).values())
    for options in ({}, {"encoding_format": "float"}):  # By default it asks for base64.
        response = client.embeddings.create(model=models.embedder, input=TEXTS, **options)
        assert_close([own.embedding for own in response.data], encoder.embed(TEXTS))
    assert [own.index for own in response.data] == [0, 1, 2] and response.usage.total_tokens == 7 + 3 * 3
    (short,) = client.embeddings.create(model=models.embedder, input="ba", dimensions=5).data
    assert_close(short.embedding, encoder.embed("ba", truncate_dim=5, normalize=True)[0])
    with pytest.raises(openai.NotFoundError) as caught:
        client.embeddings.create(model="text-embedding-3-small", input="ba")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="another").models.list()


@pytest.mark.host
def test_the_body_has_openais_fields_and_base64_is_little_endian_float32(port, models):
    _, body = send(port, "/v1/embeddings", {"input": [LONG], "encoding_format": "base64"})
    (item,) = body["data"]
    with pytest.warns(UserWarning, match="were cut"):
        expected = Encoder.from_pretrained(models.embedder).embed(LONG)[0]
    assert_close(np.frombuffer(base64.b64decode(item["embedding"]), "<f4"), expected)
    assert item["truncated"] is True
    _, body = send(port, "/v1/embeddings", {"input": "ba", "user": "anyone"})
    openai.types.CreateEmbeddingResponse.model_validate(body, strict=True)
    openai.types.Model.model_validate(send(port, "/v1/models")[1]["data"][0], strict=True)
    openai.types.ErrorObject.model_validate(send(port, "/v1/embeddings", {})[1]["error"], strict=True)


@pytest.mark.host
def test_langchain(port, models):
    options = {"model": models.embedder, "base_url": f"http://127.0.0.1:{port}/v1", "api_key": KEY}
    embeddings = OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
    expected = Encoder.from_pretrained(models.embedder).embed(TEXTS)
    assert_close(embeddings.embed_documents(TEXTS), expected)
    assert_close(embeddings.embed_query(TEXTS[1]), expected[1])


@pytest.mark.host
def test_the_hubs_client(port, models):
    client, encoder = InferenceClient(f"http://127.0.0.1:{port}", token=KEY), Encoder.from_pretrained(models.embedder)
    assert_close(client.feature_extraction(TEXTS), encoder.embed(TEXTS))
    found = client.feature_extraction("ba", normalize=False, prompt_name="query", truncate=True)
    assert_close(found, encoder.embed("ba", normalize=False, prompt_name="query"))
    with running(models.classifier) as other:
        (best,) = InferenceClient(f"http://127.0.0.1:{other}", token=KEY).text_classification("ba be", top_k=1)
    (answer,) = Encoder.from_pretrained(models.classifier).predict("ba be")
    assert (best.label, best.score) == (answer["label"], pytest.approx(answer["score"], abs=1e-5))


def test_rerank_and_predict_have_teis_forms(port, models):
    expected = Encoder.from_pretrained(models.reranker).rerank("ku", TEXTS)
    _, ranks = send(port, "/rerank", {"query": "ku", "texts": TEXTS, "return_text": True})
    assert ranks == [vars(own) | {"score": pytest.approx(own.score, abs=1e-5)} for own in expected]
    _, raw = send(port, "/rerank", {"query": "ku", "texts": TEXTS, "raw_scores": True})
    assert_close([1 / (1 + np.exp(-own["score"])) for own in raw], [own.score for own in expected])
    assert "text" not in raw[0]

    classifier = Encoder.from_pretrained(models.classifier)

    def listed(answer):
        ordered = sorted(answer["probabilities"].items(), key=lambda item: -item[1])
        return [{"label": label, "score": pytest.approx(score, abs=1e-5)} for label, score in ordered]

    assert send(port, "/predict", {"inputs": "ba"})[1] == listed(*classifier.predict("ba"))
    assert send(port, "/predict", {"inputs": ["ba", "ko"]})[1] == listed(*classifier.predict([("ba", "ko")]))
    assert send(port, "/predict", {"inputs": [["ba"], ["ko"]]})[1] == list(
        map(listed, classifier.predict(["ba", "ko"]))
    )


@pytest.mark.host
@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": [101, 7]}, 400, "holds token ids"),
        ("/v1/embeddings", {"input": [[101, 7]]}, 400, "check_embedding_ctx_length=False"),
        ("/embed", {"inputs": ["ba", [101]]}, 422, "holds token ids"),
        ("/v1/embeddings", {"input": ["ba", ""]}, 400, "input[1] must be a text that is not empty"),
        ("/v1/embeddings", {"input": []}, 400, "one text or more"),
        ("/v1/embeddings", {"input": "ba", "dimensions": 49}, 400, "only 48 numbers"),
        ("/v1/embeddings", {"input": "ba", "encoding_format": "int8"}, 400, "encoding_format: Input should be"),
        ("/v1/embeddings", {"input": "ba", "prompt_name": "other"}, 400, "it has query"),
        ("/v1/embeddings", {"input": ["ba"] * 9}, 413, "9 texts, but the limit is 8"),
        ("/v1/embeddings", {"input": "ba " * 2000}, 413, "past the limit of 5,000 bytes"),
        ("/v1/embeddings", b'{"input": "ba', 400, "Invalid JSON"),
        ("/v1/embeddings", b'{"input": "\\ud800"}', 400, "Invalid JSON"),
        ("/v1/embeddings", b'{"input": "\xff"}', 400, "Invalid JSON"),
        ("/v1/embeddings", b"[" * 4000, 400, "Invalid JSON"),
        ("/v1/chat/completions", {}, 404, "no such endpoint"),
        ("/embed", {"inputs": LONG, "truncate": False}, 413, "text 0: it is longer than the limit of 30 tokens"),
        ("/embed", {"inputs": "ba", "truncation_direction": "Left"}, 422, "cut on the right"),
        ("/rerank", {"query": "ba"}, 422, "texts: Field required"),
        ("/rerank", {"query": "ba", "texts": ["ko"], "model": "other"}, 404, "the models that can rerank here are"),
        ("/predict", {"inputs": ["ba", "be", "bi"]}, 422, "or a batch such as"),
        ("/predict", {"inputs": [["ba"], ["be", "bi"]]}, 422, "both pairs and single texts"),
    ],
)
def test_a_bad_request_gets_its_apis_error(port, path, body, status, message):
    found, answer = send(port, path, body)
    if path.startswith("/v1/"):
        assert set(answer["error"]) == {"message", "type", "param", "code"} and message in answer["error"]["message"]
    else:
        assert answer["error_type"] == "validation" and message in answer["error"]
    assert found == status


@pytest.mark.host
def test_only_the_health_needs_no_key(port):
    paths = {
        "/health": None,
        "/metrics": None,
        "/v1/models": None,
        "/embed": {},
        "/rerank": {},
        "/predict": {},
        "/": {},
    }
    assert [send(port, path, body, key="a-ke")[0] for path, body in paths.items()] == [200] + [401] * 6


@pytest.fixture
def held(monkeypatch):
    """Batches wait until `go` is set, and one with the text "mu mu" fails."""
    state, compute = SimpleNamespace(go=threading.Event(), batches=[]), work.Embedding.__call__

    def holding(self, records):
        state.batches.append(len(records))
        assert state.go.wait(60)
        if any(record.text == "mu mu" for record in records):
            raise RuntimeError("could not embed mu mu")
        return compute(self, records)

    monkeypatch.setattr(work.Embedding, "__call__", holding)
    return state


@pytest.mark.host
def test_waiting_requests_share_a_batch_a_bad_one_fails_alone_and_a_full_queue_says_so(models, held, caplog):
    caplog.set_level(logging.DEBUG)
    texts = ["ko ko", *corpora.STEMS[:6], "mu mu"]
    with running(models.embedder, max_waiting_texts=8) as port, ThreadPoolExecutor(8) as pool:
        pending = [pool.submit(send, port, "/embed", {"inputs": texts[0]})]
        until(lambda: held.batches == [1])  # It waited for no other.
        pending += [pool.submit(send, port, "/embed", {"inputs": text}) for text in texts[1:]]
        until(lambda: metric(port, "mlmfast_waiting_texts") == 8)
        assert send(port, "/embed", {"inputs": "ba"}) == (
            429,
            {"error": "the queue is full; try again shortly", "error_type": "overloaded"},
        )
        held.go.set()
        *good, bad = (own.result() for own in pending)
        assert metric(port, "mlmfast_waiting_texts") == 0
        assert metric(port, 'mlmfast_requests_total{path="/embed",status="200"}') == 7
    assert held.batches[:2] == [1, 7]
    assert_close([vector for _, (vector,) in good], Encoder.from_pretrained(models.embedder).embed(texts[:-1]))
    assert bad == (500, {"error": "the server failed with RuntimeError", "error_type": "backend"})
    assert "RuntimeError" in caplog.text and "mu mu" not in caplog.text and "ko ko" not in caplog.text


@pytest.mark.host
def test_a_large_request_lets_others_in_and_an_abandoned_one_is_dropped(models, held):
    with running(models.embedder, key=None, max_waiting_texts=600) as port, ThreadPoolExecutor(2) as pool:
        large = pool.submit(send, port, "/embed", {"inputs": ["ba"] * 700})
        until(lambda: held.batches)
        with socket.create_connection(("127.0.0.1", port)) as gone:
            gone.sendall(b'POST /embed HTTP/1.1\r\nContent-Length: 24\r\n\r\n{"inputs": ["ko", "ku"]}')
            until(lambda: metric(port, "mlmfast_waiting_texts") == 302)
        until(lambda: metric(port, "mlmfast_waiting_texts") == 300)
        small = pool.submit(send, port, "/embed", {"inputs": "na"})
        until(lambda: metric(port, "mlmfast_waiting_texts") == 301)
        held.go.set()
        assert (len(large.result()[1]), small.result()[0]) == (700, 200)
    assert held.batches == [256, 1, 256, 188]


@pytest.mark.host
def test_without_a_name_a_reranker_ranks_and_a_classifier_predicts_in_either_order(models, tmp_path):
    sentiment = corpora.checkpoint(tmp_path, transformers.BertForSequenceClassification, num_labels=2)
    for names in ((sentiment, models.reranker), (models.reranker, sentiment)):
        with running(models.embedder, *names) as port:
            ranking = {"query": "ba", "texts": TEXTS}
            assert send(port, "/rerank", ranking) == send(port, "/rerank", ranking | {"model": models.reranker})
            assert [send(port, "/predict", {"inputs": "ba"})[1]] == send(
                port, "/", {"inputs": "ba", "model": sentiment}
            )[1]


@pytest.mark.host
def test_a_slow_or_silent_client_is_let_go_but_a_slow_answer_is_waited_for(models, held, monkeypatch):
    monkeypatch.setattr(app, "SECONDS_TO_SEND", 0.5)
    starts = [b"", b"POST /embed HTTP/1.1\r\nHost", b"POST /embed HTTP/1.1\r\nContent-Length: 50\r\n\r\n{"]
    with running(models.embedder, key=None) as port, ThreadPoolExecutor(1) as pool:
        patient = pool.submit(send, port, "/embed", {"inputs": "ba"})
        until(lambda: held.batches)
        answers = []
        for start in starts:
            with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
                connection.sendall(start)
                answers.append(connection.recv(12))
        held.go.set()
        assert answers == [b"", b"", b"HTTP/1.1 408"] and patient.result()[0] == 200


@pytest.mark.host
def test_other_machines_need_a_key_or_a_word(models, capsys, monkeypatch):
    monkeypatch.setenv("MLMFAST_API_KEY", " ")
    assert ServeSettings(model="any").host == "127.0.0.1"
    for host in ("0.0.0.0", "::"):
        assert "set MLMFAST_API_KEY, or give --without-key" in command(capsys, "serve", code=2, model="any", host=host)
    for key, options in ((KEY, {}), (None, {"without_key": True})):  # Neither socket listens.
        server.bound_socket(ServeSettings(model="any", host="0.0.0.0", port=0, **options), key).close()


@pytest.mark.host
def test_a_port_in_use_and_a_tagger_get_one_line(port, tmp_path):
    with pytest.raises(UsageError, match=f"cannot listen on 127.0.0.1, port {port}"):
        server.serve(ServeSettings(model="any", port=port))
    with pytest.raises(UsageError, match="it tags words"):
        server.serve(ServeSettings(model=corpora.checkpoint(tmp_path, transformers.BertForTokenClassification), port=0))


@pytest.mark.host
@pytest.mark.host
def test_the_thread_that_loads_the_models_keeps_no_pool_of_threads(models):
    """Beside the batcher's, it would make more threads than cores, which then sleep between kernels."""

    def all_threads():
        return set(os.listdir("/proc/self/task"))

    def after_loading():
        torch.set_num_threads(2)
        others = all_threads()
        torch.ones(2**20).sin()
        pool = all_threads() - others
        server.make_server(ServeSettings(model=[models.embedder], port=0), None)[1].close()
        return pool

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1) as loader:
        pool = loader.submit(after_loading).result()
        torch.set_num_threads(threads)
        assert pool
        until(lambda: not pool & all_threads())


def test_sigterm_finishes_what_was_accepted_and_no_text_is_logged(models):
    arguments = [sys.executable, "-m", "mlmfast", "serve", "--model", models.embedder, "--port", "0"]
    with subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, env=os.environ | {"MLMFAST_API_KEY": KEY}
    ) as process:
        try:
            port = int(next(line for line in process.stderr if line.startswith("Serving")).rpartition(":")[2])
            body = json.dumps({"inputs": ["ko ku ka", LONG]}).encode()
            head = f"POST /embed HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
            with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
                connection.sendall(head.encode() + body[:5])
                assert send(port, "/health")[0] == 200
                process.send_signal(signal.SIGTERM)
                until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) != 0)
                connection.sendall(body[5:])
                answer = connection.makefile("rb").read()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
        assert answer.startswith(b"HTTP/1.1 200") and b"x-truncated-texts: 1" in answer
        assert process.stderr.read() == ""
