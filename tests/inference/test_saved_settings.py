"""What sentence-transformers and tokenizers save with a checkpoint is followed, or refused by its name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import mlmfast
from mlmfast import Encoder
from mlmfast.errors import UsageError
from mlmfast.text.tokens import Framer
from tests.helpers import corpora
from tests.helpers.corpora import edit
from tests.helpers.support import tiny_stock

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:mlmfast. . of . texts")]
TEXTS = ["ba be bitsry .", "", "ka , kets [MASK]", " ".join(corpora.WORDS)]
PROMPTS = {"query": "ku ko , ", "passage": "mu "}
KANA = "ねこがすきいぬ。"


def saved(folder, *later, pooling=None, text=None, **general):
    encoder = modules.Transformer(corpora.checkpoint(folder / "source", transformers.BertModel), **text or {})
    model = SentenceTransformer(modules=[encoder, modules.Pooling(48, **pooling or {}), *later], **general)
    for parameter in torch.nn.ModuleList(later).parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def assert_same_vectors(model, reference=None, **options):
    theirs = {"normalize_embeddings" if name == "normalize" else name: value for name, value in options.items()}
    expected = SentenceTransformer(str(reference or model)).encode(TEXTS, **theirs)
    np.testing.assert_allclose(Encoder.from_pretrained(model).embed(TEXTS, **options), expected, atol=2e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("modes", ["cls", "mean", ("lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens", "cls")])
def test_each_pooling_with_and_without_the_prompt(tmp_path, modes, include_prompt):
    pooling = {"pooling_mode": modes, "include_prompt": include_prompt}
    model = saved(tmp_path, pooling=pooling, prompts=PROMPTS, default_prompt_name="passage")
    for options in ({}, {"prompt_name": "query"}, {"prompt": "bo bu "}, {"prompt": ""}):
        assert_same_vectors(model, **options)


def test_the_modules_after_pooling(tmp_path):
    later = [
        modules.Dense(48, 20),
        modules.Normalize(),
        modules.Dense(20, 20, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(20),
        modules.Dense(20, 12, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    model = saved(tmp_path, *later)
    torch.save(load_file(model / "2_Dense/model.safetensors"), model / "2_Dense/pytorch_model.bin")
    (model / "2_Dense/model.safetensors").unlink()
    assert_same_vectors(model)
    encoder = Encoder.from_pretrained(model)
    assert encoder.embed([]).shape == (0, 12)
    with pytest.raises(UsageError, match="its modules after pooling do not take vectors of 96 numbers"):
        encoder.embed("ba", layers=[0, 1], combine="concat")


def test_a_vector_is_cut_after_the_checkpoints_normalising_and_before_the_callers(tmp_path):
    model = saved(tmp_path, modules.Normalize(), truncate_dim=32)
    for options in ({}, {"truncate_dim": 40}, {"truncate_dim": 8, "normalize": True}):
        assert_same_vectors(model, **options)
    with pytest.raises(UsageError, match="truncate_dim is 49, but the vectors have only 48 numbers"):
        Encoder.from_pretrained(model).embed("ba", truncate_dim=49)


@pytest.mark.parametrize("setting", [{"truncation_side": "left"}, {"split_special_tokens": True}], ids=str)
def test_a_tokenizers_own_settings(tmp_path, setting):
    model = saved(tmp_path, text={"max_seq_length": 16})
    before = Encoder.from_pretrained(model).embed(TEXTS)
    edit(model / "tokenizer_config.json", **setting)
    assert_same_vectors(model)
    assert not np.allclose(Encoder.from_pretrained(model).embed(TEXTS), before)


def test_the_oldest_layout_is_read_and_trained_on(tmp_path):
    model = saved(tmp_path, modules.Dense(48, 20))
    (model / "sentence_bert_config.json").unlink()
    (inner := model / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.move(model / name, inner)
    (inner / "sentence_distilbert_config.json").write_text('{"max_seq_length": 9}')
    first, *others = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([first | {"path": inner.name}, *others]))
    assert_same_vectors(model)

    mlmfast.train(model, corpora.corpus(tmp_path / "a.txt"), tmp_path / "trained", steps=1, lr=1e-12)
    assert_same_vectors(tmp_path / "trained")
    assert_same_vectors(tmp_path / "trained", reference=model)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 8}}}, "it sets processing_kwargs"),
        ("sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": False}}, "it sets tokenizer_args"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "it sets transformer_task"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "its model_type is SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name, 'x', is not among"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "it pools by median"),
        ("1_Pooling/config.json", {"trim": 2}, "its Pooling module sets trim"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "Dense module sets module_input_name"),
        ("2_Dense/config.json", {"activation_function": "os.abort"}, "its activation is os.abort"),
        ("2_Dense/config.json", {"gain": 2}, "Dense module in 2_Dense does not load: .*gain"),
    ],
)
def test_any_other_setting_is_refused_by_its_name(tmp_path, file, changes, message):
    model = saved(tmp_path, modules.Dense(48, 20))
    edit(model / file, **changes)
    encoder = Encoder.from_pretrained(model)
    with pytest.raises(UsageError, match=message):
        encoder.embed("ba")
    assert encoder.embed_words("ba")


def test_settings_that_change_nothing_are_passed_over(tmp_path):
    model = saved(tmp_path)
    edit(model / "sentence_bert_config.json", query_length=4, model_args={"dtype": "float32"})
    assert_same_vectors(model)


def test_fill_finds_its_mask_where_special_tokens_are_split(tmp_path):
    expected = Encoder.from_pretrained(corpora.checkpoint(tmp_path)).fill("ba [MASK]")
    edit(tmp_path / "tokenizer_config.json", split_special_tokens=True)
    assert Encoder.from_pretrained(tmp_path).fill("ba [MASK]") == expected


def test_a_module_from_elsewhere_is_refused(tmp_path):
    model = saved(tmp_path, modules.Normalize())
    *others, last = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([*others, last | {"type": "custom.Normalize"}]))
    with pytest.raises(UsageError, match=r"it has a custom\.Normalize module"):
        Encoder.from_pretrained(model).embed("ba")
    (model / "modules.json").write_text(json.dumps([*others, last | {"path": "../source"}]))
    with pytest.raises(UsageError, match="outside the checkpoint"):
        Encoder.from_pretrained(model)


def test_a_prompts_name_must_be_known(tmp_path):
    encoder = Encoder.from_pretrained(saved(tmp_path))
    with pytest.raises(UsageError, match="no prompt called 'question'"):
        encoder.embed("ba", prompt_name="question")
    with pytest.raises(UsageError, match="not both"):
        encoder.embed("ba", prompt_name="query", prompt="ku ")
    with pytest.warns(UserWarning, match="saves no prompts"):
        assert np.array_equal(encoder.embed("ba", prompt_name="query"), encoder.embed("ba"))


@pytest.fixture
def japanese(tmp_path):
    """Its tokenizer is pure Python."""
    (vocabulary := tmp_path / "vocab.txt").write_text("\n".join([*corpora.VOCABULARY[:5], *KANA]), encoding="utf-8")
    options = {"word_tokenizer_type": "basic", "subword_tokenizer_type": "character"}
    transformers.BertJapaneseTokenizer(str(vocabulary), **options).save_pretrained(tmp_path / "model")
    tiny_stock(vocab_size=5 + len(KANA)).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("in_python", [True, False])
def test_a_pair_is_cut_as_its_tokenizer_cuts_it(japanese, side, in_python):
    tokenizer = transformers.AutoTokenizer.from_pretrained(japanese) if in_python else corpora.tokenizer()
    tokenizer.model_input_names = ["input_ids", "token_type_ids"]
    tokenizer.truncation_side, words = side, list(KANA) if in_python else corpora.STEMS
    framer = Framer(tokenizer, 10)
    for sizes in [(2, 3), (8, 2), (2, 8), (8, 6), (6, 8), (4, 4)]:
        texts = [" ".join(words[:size]) for size in sizes]
        expected = tokenizer(*texts, truncation=True, max_length=10, return_token_type_ids=True)
        example = framer.frame(*framer.ids(texts))
        assert example.input_ids.tolist() == expected.input_ids
        assert example.token_type_ids.tolist() == expected.token_type_ids


def test_a_python_tokenizer_serves_all_but_offsets(japanese, tmp_path):
    encoder, text = Encoder.from_pretrained(japanese), "ねこが[MASK]き"
    expected = transformers.pipeline("fill-mask", japanese)(text)
    assert [found.score for found in encoder.fill(text)[0]] == pytest.approx([e["score"] for e in expected], abs=1e-5)
    np.testing.assert_allclose(encoder.embed(KANA), SentenceTransformer(japanese).encode([KANA]), atol=2e-5)
    with pytest.raises(UsageError, match="BertJapaneseTokenizer is not built on the tokenizers library"):
        encoder.embed_words(KANA)

    (corpus := tmp_path / "a.txt").write_text("ねこがすき。いぬ。\n\n" * 40, encoding="utf-8")
    assert mlmfast.train(japanese, corpus, tmp_path / "trained", steps=2)["step"] == 2
    stores = [np.fromfile(path, "u1") for path in Path(tmp_path.parent, "stores").glob("*/starts.bin")]
    assert [3, 1, 1, 1, 1, 1, 2, 1, 1] * 40 in [starts.tolist() for starts in stores]
    (table := tmp_path / "a.csv").write_text("text,label\n" + "ねこ,cat\nいぬ,dog\n" * 4, encoding="utf-8")
    mlmfast.finetune(japanese, table, tmp_path / "tuned", task="classify", steps=1)
    assert len(mlmfast.predict(tmp_path / "tuned", table)) == 8
