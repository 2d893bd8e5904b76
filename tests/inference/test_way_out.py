"""`Encoder` and the commands on stock's forward: under a patch, and for families that have no packed path."""

import pickle

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.bert.modeling_bert import BertOutput

import mlmfast
from mlmfast import Encoder
from mlmfast.errors import UsageError
from mlmfast.models.owned import padded
from mlmfast.models.owned.model import PackedTexts
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.support import tiny_stock

pytestmark = pytest.mark.filterwarnings("ignore:mlmfast")
TEXTS = ["ba be bi .", "ka", " ".join(corpora.STEMS), "ko ku , la", "mu " * 9]
ROWS = [{"text": " ".join(own[:2]), "label": "ab"[len(own) % 2]} for own in corpora.documents(24)]
TAGGED = [{"tokens": own[0].split(), "tags": ["B-X"] + ["O"] * own[0].count(" ")} for own in corpora.documents(24)]
CHAT = "{% for message in messages %}<s> {{ message.role }} {{ message.content }} <e> {% endfor %}<s> answer"
DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 24}


def patch(monkeypatch, scale=1):
    def forward(self, hidden_states, input_tensor):
        return self.LayerNorm(self.dropout(self.dense(hidden_states)) + scale * input_tensor)

    monkeypatch.setattr(BertOutput, "forward", forward)


def decoder_checkpoint(folder, kind, chat_template=None, **changes):
    """Like Qwen3's, its tokenizer adds no token to a text, pads on the left, and has neither a mask nor an unknown."""
    words = ["<pad>", "<s>", "<e>", "?", "yes", "no", "user", "system", "query", "document", "answer", ".", ","]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words + corpora.STEMS)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<e>", "padding_side": "left", "chat_template": chat_template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    kind(transformers.Qwen3Config(vocab_size=backend.get_vocab_size(), **DECODER, **changes)).save_pretrained(folder)
    return str(folder)


def test_under_a_patch_every_method_of_an_encoder_gives_the_patched_results(tmp_path, monkeypatch):
    """The packed path gets the same function from weights: halving a sum's other term changes nothing for a norm."""
    stock = tiny_stock(vocab_size=len(corpora.VOCABULARY))
    model = corpora.checkpoint(tmp_path / "halved")
    stock.save_pretrained(whole := corpora.checkpoint(tmp_path / "whole"))
    for layer in stock.bert.encoder.layer:
        layer.output.dense.weight.data /= 2
        layer.output.dense.bias.data /= 2
    stock.save_pretrained(model)
    fast = Encoder.from_pretrained(model)
    patch(monkeypatch, scale=2)
    with pytest.warns(UserWarning, match="on padded batches, which is slower, because BertOutput.forward is patched"):
        slow = pickle.loads(pickle.dumps(Encoder.from_pretrained(whole)))
    for result in (
        lambda own: own.embed(TEXTS),
        lambda own: own.embed(TEXTS, pooling="cls"),
        lambda own: own.embed(TEXTS, pooling="max", layers=[0, -2], combine="concat"),
        lambda own: [word.vector for text in own.embed_words(TEXTS) for word in text],
        lambda own: [guess.score for mask in own.fill("ba [MASK] bi [MASK]") for guess in mask],
        lambda own: own.score(TEXTS[:2]),
    ):
        np.testing.assert_allclose(result(slow), result(fast), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("objective", ["mlm", "mlm+nsp", "mlm+sbo"])
def test_pre_training_takes_the_same_steps_on_either_path(tmp_path, monkeypatch, objective):
    model = corpora.checkpoint(tmp_path / "model", transformers.BertForPreTraining)
    options = {"steps": 3, "max_length": 24, "batch_tokens": 128, "objective": objective, "precision": "fp32"}
    data = corpora.corpus(tmp_path / "corpus.txt", 80)
    expected = mlmfast.train(model, data, tmp_path / "packed", **options)
    patch(monkeypatch)
    with pytest.warns(UserWarning, match="is patched"):
        assert mlmfast.train(model, data, tmp_path / "padded", **options) == pytest.approx(expected, rel=1e-4)


@pytest.mark.short
@pytest.mark.parametrize(("task", "rows"), [("classify", ROWS), ("tag", TAGGED)], ids=["classify", "tag"])
def test_fine_tuning_and_its_answers_are_the_same_on_either_path(tmp_path, monkeypatch, task, rows):
    model, options = corpora.checkpoint(tmp_path / "model"), {"steps": 2, "dropout": 0.0, "precision": "fp32"}

    def results(folder):
        loss = mlmfast.finetune(model, rows, tmp_path / folder, task=task, eval_data=corpora.unseen(rows), **options)[
            "loss"
        ]
        answers = mlmfast.predict(tmp_path / folder, rows[:5], precision="fp32")
        return [loss, *(own["score"] for answer in answers for own in answer.get("entities", [answer]))]

    expected = results("packed")
    patch(monkeypatch)
    with pytest.warns(UserWarning, match="is patched"):
        assert results("padded") == pytest.approx(expected, rel=1e-4)


@pytest.mark.host
@pytest.mark.parametrize("chat_template", [None, CHAT], ids=["plain", "chat"])
def test_a_qwen3_embedder_gives_sentence_transformers_vectors(tmp_path, chat_template):
    encoder = modules.Transformer(decoder_checkpoint(tmp_path / "source", transformers.Qwen3Model, chat_template))
    steps = [encoder, modules.Pooling(32, "lasttoken"), modules.Normalize()]
    stock = SentenceTransformer(modules=steps, prompts={"query": "ko ku "})
    stock.save(str(tmp_path / "model"), create_model_card=False)
    with pytest.warns(UserWarning, match="slower, because its family, qwen3, has no packed path"):
        ours = Encoder.from_pretrained(tmp_path / "model")
    for options in ({}, {"prompt_name": "query"}):
        np.testing.assert_allclose(ours.embed(TEXTS, **options), stock.encode(TEXTS, **options), atol=2e-5)
    assert np.isfinite(ours.embed(["", "ba"])).all() and np.isfinite(ours.embed("")).all()

    narrow = Encoder.from_pretrained(tmp_path / "model", dtype=torch.bfloat16).embed(TEXTS)
    assert 0 < np.abs(narrow - ours.embed(TEXTS)).max() < 2**-5
    with pytest.raises(UsageError, match="int8 cannot be used, because it needs the packed path"):
        Encoder.from_pretrained(tmp_path / "model", dtype=torch.int8)


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "chat_template"),
    [(transformers.Qwen3ForSequenceClassification, None), (transformers.Qwen3ForCausalLM, CHAT)],
)
def test_a_qwen3_reranker_gives_the_cross_encoders_scores(tmp_path, kind, chat_template):
    stock = CrossEncoder(decoder_checkpoint(tmp_path / "source", kind, chat_template, num_labels=1, pad_token_id=0))
    stock.save(str(tmp_path / "model"), create_model_card=False)
    ranked = Encoder.from_pretrained(tmp_path / "model").rerank("ba be", TEXTS)
    expected = stock.predict([("ba be", text) for text in TEXTS])
    np.testing.assert_allclose([own.score for own in ranked], expected[[own.index for own in ranked]], atol=1e-5)


@pytest.mark.host
def test_the_encoder_of_a_t5_gives_sentence_transformers_vectors(tmp_path):
    config = transformers.T5Config(vocab_size=len(corpora.VOCABULARY), d_model=32, d_ff=48, num_layers=2, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    corpora.tokenizer().save_pretrained(tmp_path)
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    np.testing.assert_allclose(Encoder.from_pretrained(tmp_path).embed(TEXTS), expected, atol=2e-5)


@pytest.mark.host
@pytest.mark.parametrize(
    ("kind", "changes"),
    [(transformers.MegatronBertForMaskedLM, {}), (transformers.DebertaV2ForMaskedLM, {"conv_kernel_size": 3})],
)
def test_the_commands_run_another_family_and_a_switch_that_the_packed_path_lacks(tmp_path, capsys, kind, changes):
    model = corpora.checkpoint(tmp_path / "model", kind, **changes)
    command(capsys, "train", model=model, data=corpora.corpus(tmp_path / "a.txt"), output=tmp_path / "out", steps=1)
    mlmfast.finetune(tmp_path / "out", ROWS, tmp_path / "tuned", task="classify", steps=1)
    expected = transformers.pipeline("text-classification", str(tmp_path / "tuned"))(TEXTS)
    found = Encoder.from_pretrained(tmp_path / "tuned").predict(TEXTS)
    assert [own["score"] for own in found] == pytest.approx([own["score"] for own in expected], abs=1e-5)


@pytest.mark.host
def test_a_decoders_lora_reranker_gives_pefts_scores(tmp_path):
    base = decoder_checkpoint(tmp_path / "base", transformers.Qwen3ForCausalLM, pad_token_id=0)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    stock = peft.get_peft_model(stock, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    stock.save_pretrained(tmp_path / "adapter")
    expected = stock(**transformers.AutoTokenizer.from_pretrained(base)("ba", "be bi", return_tensors="pt")).logits
    (ranked,) = Encoder.from_pretrained(tmp_path / "adapter").rerank("ba", "be bi")
    assert ranked.score == pytest.approx(expected.sigmoid().item(), abs=1e-5)


def test_one_long_text_does_not_pad_the_short_ones():
    lengths = torch.tensor([0, 3, 512, 300, *[4] * 50])
    texts = PackedTexts(torch.ones(1, lengths.sum()), None, lengths.cumsum(0), 512)
    assert [own.texts.is_token.shape for own in padded._groups(texts, 2048)] == [(2, 512), (51, 4)]
