"""A tokenizer gives the ids that the checkpoint's own files call for, whatever its class would assume."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from mlmfast.models.loading.checkpoints import load_tokenizer
from mlmfast.models.loading.source import Checkpoint

pytestmark = pytest.mark.host
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TEXT = "Rose rose rosé"


def tokens_of(folder):
    """As loaded here, and from what is then saved by transformers itself."""
    transformers.BertConfig().save_pretrained(folder)
    tokenizer = load_tokenizer(Checkpoint(str(folder)))
    tokenizer.save_pretrained(folder / "again")
    transformers.BertConfig().save_pretrained(folder / "again")
    again = transformers.AutoTokenizer.from_pretrained(folder / "again")
    assert again(TEXT).input_ids == tokenizer(TEXT).input_ids and again.mask_token == "[MASK]"
    return tokenizer.tokenize(TEXT)


@pytest.mark.parametrize(
    ("words", "settings", "expected"),
    [
        (["Rose", "rose", "rosé"], None, ["Rose", "rose", "rosé"]),
        (["Rose", "rose", "rosé"], {"model_max_length": 64}, ["Rose", "rose", "rosé"]),
        (["Rose", "rose", "rosé"], {"do_lower_case": True}, ["rose"] * 3),
        (["rose", "rosé"], None, ["rose", "rose", "rosé"]),
        (["rose"], None, ["rose"] * 3),
        (["Rose", "rose", *(a + b for a in "abcdefghijklmn" for b in "abcdefghijklmn")], None, ["rose"] * 3),
    ],
    ids=["cased", "other settings", "told to lower", "accents", "uncased", "one added name"],
)
def test_a_vocabulary_alone(tmp_path, words, settings, expected):
    (tmp_path / "vocab.txt").write_text("\n".join(SPECIAL + words), "utf-8")
    if settings is not None:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokens_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("model", "trainer", "normalizer"),
    [
        (models.WordPiece, trainers.WordPieceTrainer, normalizers.BertNormalizer(lowercase=False)),
        (models.WordPiece, trainers.WordPieceTrainer, normalizers.NFC()),
        (models.BPE, trainers.BpeTrainer, normalizers.Lowercase()),
    ],
    ids=["cased", "another normaliser", "another model"],
)
def test_a_whole_pipeline_without_settings(tmp_path, model, trainer, normalizer):
    saved = Tokenizer(model(unk_token="[UNK]"))
    saved.normalizer, saved.pre_tokenizer = normalizer, pre_tokenizers.BertPreTokenizer()
    saved.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    saved.train_from_iterator([TEXT], trainer(special_tokens=SPECIAL, show_progress=False))
    saved.save(str(tmp_path / "tokenizer.json"))
    assert tokens_of(tmp_path) == saved.encode(TEXT, add_special_tokens=False).tokens
