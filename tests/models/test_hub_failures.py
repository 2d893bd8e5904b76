"""Only "no such file" means that a checkpoint lacks one. The hub here is our own, on the loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import transformers
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from mlmfast import Encoder
from mlmfast.errors import UsageError
from tests.helpers import corpora

pytestmark = pytest.mark.host
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        if (self.command, name) in self.server.failing:
            return self.server.failing[self.command, name], b""
        if name and (folder / name).is_file():
            return 200, (folder / name).read_bytes()
        if path.endswith(("/org/model", "/revision/main")):
            return 200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": []}).encode()
        return (200, b"[]") if "/tree/" in path else (404, b"")

    def do_GET(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    encoder = modules.Transformer(corpora.checkpoint(tmp_path / "source", transformers.BertModel))
    steps = [encoder, modules.Pooling(48, "cls"), modules.Dense(48, 8)]
    SentenceTransformer(modules=steps).save(str(tmp_path / "served"), create_model_card=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failing = tmp_path / "served", {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        # transformers keeps the first client that it makes, and later tests would retry this address for minutes.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield server
        server.shutdown()


def vectors(name="org/model"):
    return Encoder.from_pretrained(name, token=False).embed(["ba be"])


@pytest.mark.parametrize(
    ("method", "file", "status"),
    [
        ("GET", "modules.json", 429),
        ("HEAD", "modules.json", 503),
        ("HEAD", "adapter_config.json", 429),
        ("GET", "tokenizer_config.json", 429),
        ("HEAD", "added_tokens.json", 500),
        ("GET", "sentence_bert_config.json", 429),
        ("GET", "2_Dense/model.safetensors", 403),
    ],
)
def test_a_failure_names_the_file_and_the_next_try_works(hub, method, file, status):
    hub.failing[method, file] = status
    with pytest.raises(UsageError, match=f"could not fetch its {file}"):
        vectors()
    hub.failing.clear()
    assert np.array_equal(vectors(), vectors(hub.folder))


def test_what_was_loaded_once_needs_no_hub(hub, monkeypatch):
    expected = vectors()
    hub.failing |= {("HEAD", file): 503 for file in ("modules.json", "adapter_config.json", "added_tokens.json")}
    assert np.array_equal(vectors(), expected)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(vectors(), expected)


def test_offline_a_cache_that_only_transformers_has_filled_gives_no_vectors(hub, monkeypatch):
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained("org/model", token=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match=r"its modules.json was never asked for"):
        vectors()
