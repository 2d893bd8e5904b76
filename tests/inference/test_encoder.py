"""Encoder, and the commands `fill` and `embed`."""

import json
import os
import weakref

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from mlmfast import Encoder
from mlmfast.errors import UsageError
from mlmfast.inference import encoder as encoders
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.sentence_models import sentence_checkpoint
from tests.helpers.support import DEVICE, FAMILIES, SMALL_MODEL, downloading, fast_path_only

TEXTS = ["ba be bitsry .", "", "ka , kets", "du " * 20, "bo"]
MINI = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def model(tmp_path):
    return corpora.checkpoint(tmp_path / "model")


def stock_states(model, text):
    stock = transformers.AutoModel.from_pretrained(model)
    with torch.no_grad():
        states = stock(
            corpora.tokenizer()(text, return_tensors="pt").input_ids, output_hidden_states=True
        ).hidden_states
    return torch.cat(states).numpy()


def loaded(name, kind=Encoder):
    with downloading(name):
        transformers.AutoConfig.from_pretrained(name)
    return kind.from_pretrained(name)


@pytest.mark.parametrize("family", FAMILIES)
def test_embed_pools_stocks_hidden_states_in_input_order(tmp_path, family):
    model = corpora.checkpoint(tmp_path, getattr(transformers, f"{family}ForMaskedLM"))
    encoder, states = Encoder.from_pretrained(model), [stock_states(model, text) for text in TEXTS]
    for pooling, pool in {
        "cls": lambda x: x[..., 0, :],
        "mean": lambda x: x.mean(-2),
        "max": lambda x: x.max(-2),
    }.items():
        for layers, combine, expected in [
            ((-1,), "mean", [pool(own[-1]) for own in states]),
            ((0, -1), "mean", [pool(own[[0, -1]].mean(0)) for own in states]),
            ([-1, 1], "concat", [pool(own[[-1, 1]]).flatten() for own in states]),
        ]:
            with fast_path_only():
                vectors = encoder.embed(iter(TEXTS), pooling=pooling, layers=layers, combine=combine, batch_tokens=12)
            assert vectors.dtype == np.float32
            np.testing.assert_allclose(vectors, expected, atol=2e-5)
    assert encoder.embed([]).shape == (0, 48)
    assert np.linalg.norm(encoder.embed("ba", normalize=True), axis=1) == pytest.approx([1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inference_runs_the_kernels_and_saves_nothing(model, dtype, triton_backend, launched):
    encoder, saved = Encoder.from_pretrained(model, dtype=dtype), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        vectors = encoder.embed(TEXTS)
    assert not saved and launched["attention_forward"] == 2
    expected = np.array([stock_states(model, text)[-1].mean(0) for text in TEXTS])
    assert np.linalg.norm(vectors - expected) / np.linalg.norm(expected) < 4 * max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:mlmfast")
@pytest.mark.parametrize(("count", "length", "at_once"), [(20_000, 2, 4096), (50, 2**17, 8)])
def test_a_stream_is_read_a_stretch_at_a_time(model, count, length, at_once):
    class Text(str):
        pass

    alive, most = weakref.WeakValueDictionary(), 0

    def stream():
        nonlocal most
        for index in range(count):
            most = max(most, len(alive))
            yield alive.setdefault(index, Text("ba".ljust(length)))

    assert len(Encoder.from_pretrained(model).embed(stream())) == count
    assert most <= 2 * at_once + 1


def test_truncation_is_counted_and_reported(model):
    with pytest.warns(UserWarning, match="2 of 5 texts were cut to 6 tokens"):
        vectors = Encoder.from_pretrained(model, max_length=6).embed(TEXTS)
    np.testing.assert_allclose(vectors[3], stock_states(model, "du " * 4)[-1].mean(0), atol=2e-5)


def test_a_words_vector_is_the_mean_of_its_pieces(model):
    text = " Ba  bitsry,\u200b ke"
    (words, nothing), states = Encoder.from_pretrained(model).embed_words([text, ""]), stock_states(model, text)[-1]
    assert [(own.text, own.start, own.end) for own in words] == [
        ("Ba", 1, 3),
        ("bitsry", 5, 11),
        (",", 11, 12),
        ("ke", 14, 16),
    ]
    expected = [states[1], states[2:5].mean(0), states[5], states[6]]
    np.testing.assert_allclose([own.vector for own in words], expected, atol=2e-5)
    assert nothing == []


def test_the_words_of_a_long_text_come_from_overlapping_windows(model):
    (words,) = Encoder.from_pretrained(model, max_length=10).embed_words(" ".join(corpora.STEMS[:30]))
    assert [own.text for own in words] == corpora.STEMS[:30]
    np.testing.assert_allclose(words[12].vector, stock_states(model, " ".join(corpora.STEMS[8:16]))[-1, 5], atol=2e-5)


@pytest.mark.host
@pytest.mark.parametrize("name", [SMALL_MODEL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_words_line_up_under_each_kind_of_tokenizer(name):
    from mlmfast.text.tokens import Framer
    from mlmfast.text.words import found_words, given_words

    tokenizer = loaded(name, transformers.AutoTokenizer)
    framer, text = Framer(tokenizer, 64), "Unbelievably,  Paris 🙂 (again)"
    found = found_words(text, framer.encode([text])[0])
    assert [text[slice(*own)] for own in found.spans] == ["Unbelievably", ",", "Paris", "🙂", "(", "again", ")"]
    words = ["Unbelievably", "\u200b", "Paris", "", "."]
    given = given_words(words, framer.encode([" ".join(words)])[0], tokenizer.unk_token_id)
    pieces = [
        tokenizer.decode(given.ids[low:high]).strip().lower()
        for low, high in zip(given.firsts, given.ends, strict=True)
    ]
    assert pieces[::2] == ["unbelievably", "paris", "."] and (given.ends > given.firsts).all()


def test_score_equals_masking_one_token_at_a_time(model, monkeypatch):
    monkeypatch.setattr(encoders, "inference_tokens", lambda device: 100)
    monkeypatch.setattr("mlmfast.models.engine.vocabulary._LOGITS_AT_ONCE", 3 * 49)
    stock, expected = transformers.AutoModelForMaskedLM.from_pretrained(model), [0.0] * len(TEXTS)
    for index, ids in enumerate(corpora.tokenizer()(TEXTS).input_ids):
        for at in range(1, len(ids) - 1):
            logits = stock(torch.tensor([[*ids[:at], 4, *ids[at + 1 :]]])).logits
            expected[index] += logits[0, at].log_softmax(0)[ids[at]].item()
    assert Encoder.from_pretrained(model).score(TEXTS) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "first"),
    [
        ("google-bert/bert-base-uncased", "The capital of France is [MASK], on the [MASK] Seine.", "paris"),
        ("FacebookAI/roberta-base", "The capital of France is [MASK], on the [MASK] Seine.", " Paris"),
        ("google-bert/bert-base-multilingual-cased", "Lisboa é a [MASK] de Portugal e a sua maior [MASK].", "capital"),
    ],
)
def test_fill_gives_the_pipelines_tokens_and_scores(name, text, first):
    masks = loaded(name).fill(text, top_k=4)
    pipeline = transformers.pipeline("fill-mask", name, device=DEVICE)
    expected = pipeline(text.replace("[MASK]", pipeline.tokenizer.mask_token), top_k=4)
    assert masks[0][0].token == first and len(masks) == 2
    for ours, theirs in zip(masks, expected, strict=True):
        assert [own.token for own in ours] == [own["token_str"] for own in theirs]
        assert [own.score for own in ours] == pytest.approx([own["score"] for own in theirs], abs=1e-4)


def test_embed_equals_sentence_transformers():
    texts = ["A man is playing a Guitar.", "", "  Spaces  ", "a long text " * 200]
    with pytest.warns(UserWarning, match="1 of 4 texts were cut to 256 tokens"):
        vectors = loaded(MINI).embed(texts)
    np.testing.assert_allclose(vectors, SentenceTransformer(MINI).encode(texts), atol=1e-5)


@pytest.mark.parametrize("mode", ["cls_token", "max_tokens"])
@pytest.mark.filterwarnings("ignore:mlmfast. 1 of 2 texts")
def test_a_sentence_checkpoints_own_settings_are_followed_in_its_old_and_new_form(tmp_path, mode):
    texts, old = ["BA Be kits", "bo " * 50], sentence_checkpoint(tmp_path / "old", **{f"pooling_mode_{mode}": True})
    SentenceTransformer(old).save(str(tmp_path / "new"), create_model_card=False)
    for name in (old, str(tmp_path / "new")):
        np.testing.assert_allclose(
            Encoder.from_pretrained(name).embed(texts), SentenceTransformer(name).encode(texts), atol=2e-5
        )


@pytest.mark.host
def test_what_an_encoder_refuses(model, tmp_path):
    encoder = Encoder.from_pretrained(model)
    other = sentence_checkpoint(tmp_path / "a", ("Transformer", "CNN", "Pooling"))
    transformers.ViTConfig().save_pretrained(tmp_path / "c")
    corpora.tokenizer().save_pretrained(tmp_path / "c")
    for call, message in [
        (lambda: encoder.fill("ba be"), r"no mask; write \[MASK\]"),
        (lambda: encoder.fill("ba " * 70 + "[MASK]"), "71 tokens, but the limit is 62"),
        (lambda: encoder.embed(["ba"], pooling="sum"), "pooling is 'sum', but must be one of cls, mean, max"),
        (lambda: encoder.fill("\udce9 [MASK]"), "is not a character"),
        (lambda: encoder.embed(["ba"], layers=[-4]), "numbers from -3 to 2"),
        (lambda: Encoder.from_pretrained(other).embed(["ba"]), "its modules are Transformer, CNN, Pooling"),
        (lambda: encoder.rerank("ba", ["be"]), "it has no head for classes, scores or tags"),
        (lambda: Encoder.from_pretrained(other).fill("[MASK]"), "no masked-language-model head"),
        (lambda: Encoder.from_pretrained(tmp_path / "c"), "its family is vit, which has no encoder of text alone"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    with pytest.raises(TypeError, match="text 1 must be a string"):
        encoder.embed(["ba", None])


def test_the_fill_command(model, capsys):
    expected = Encoder.from_pretrained(model).fill("[MASK] ba [MASK]", top_k=2)
    printed = json.loads(command(capsys, "fill", "[MASK] ba [MASK]", model=model, top_k=2, json=True, precision="fp32"))
    assert printed == [[{"token": own.token, "score": own.score} for own in mask] for mask in expected]
    assert "no mask" in command(capsys, "fill", "ba", model=model, code=2)


def test_the_embed_command_writes_a_row_for_each_line_or_nothing(model, tmp_path, capsys):
    (source := tmp_path / "a.txt").write_text("\r\n".join(TEXTS) + "\r\n")
    out, encoder = tmp_path / "a.npy", Encoder.from_pretrained(model)
    given = {"model": model, "input": source, "output": out, "precision": "fp32"}
    command(capsys, "embed", **given, layers="-2,-1", combine="concat", normalize=True, prompt="ku ")
    vectors = encoder.embed([f"ku {own}" for own in TEXTS], layers=[-2, -1], combine="concat", normalize=True)
    np.testing.assert_array_equal(np.load(out), vectors)

    command(capsys, "embed", **given, dimensions=2, plot=tmp_path / "a.png")
    left, values, _ = np.linalg.svd((vectors := encoder.embed(TEXTS)) - vectors.mean(0))
    np.testing.assert_allclose(abs(np.load(out)), abs(left[:, :2] * values[:2]), atol=1e-4)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    before = {path: path.read_bytes() for path in tmp_path.glob("*a.*")}
    assert "a.txt:2: the text does not hold --word 'BA'" in command(capsys, "embed", **given, word="BA", code=2)
    assert "is an input file" in command(capsys, "embed", **given | {"output": source}, code=2)
    assert "one of the model's" in command(capsys, "embed", **given | {"output": f"{model}/config.json"}, code=2)
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "an ordinary file" in command(capsys, "embed", **given | {"output": pipe}, code=2)
    assert "cannot make 9 dimensions of 5 texts" in command(capsys, "embed", **given, dimensions=9, code=2)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*a.*")}
