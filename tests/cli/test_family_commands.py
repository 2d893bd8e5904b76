"""Every command and `Encoder`, on a tiny model of every family, against stock's code on the same checkpoint."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.models.owned.packed import owned
from mlmfast.settings import Task
from mlmfast.text.batches import Shape, pack
from mlmfast.text.tokens import Example
from mlmfast.training.objectives import TaskLoss
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics, weights
from tests.helpers.support import DEVICE, FAMILIES, fast_path_only, gradients, output_of, tiny_config, tiny_stock

pytestmark = pytest.mark.host
QUICK = {"steps": 3, "batch_tokens": 128, "lr": 1e-3, "precision": "fp32"}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
OF_PROTEINS = ("Esm", "Esmc")
# Where a family's usual tiny config would hide a mistake.
CHANGES = {"Albert": {"inner_group_num": 2}, "DebertaV2": {"type_vocab_size": 0}}


@pytest.fixture(autouse=True)
def never_stocks_path():
    with fast_path_only():
        yield


def reversed_text(text):
    return " ".join(text.split()[::-1]) if " " in text else text[::-1]


def masked_lm(family):
    return getattr(transformers, f"{family}ForMaskedLM")


def checkpoint(folder, family):
    """All but the protein models get a tokenizer that gives type ids, whether or not they have a table of types."""
    if family == "Esm":
        return corpora.esm_checkpoint(folder)
    if family == "Esmc":
        return corpora.esmc_checkpoint(folder)
    return corpora.checkpoint(folder, masked_lm(family), **CHANGES.get(family, {}))


def texts_for(family):
    if family in OF_PROTEINS:
        return list(corpora.proteins().values())
    return [document[0] for document in corpora.documents(24)]


def text_file(path, texts):
    path.write_text("\n".join(f"{text}\n" for text in texts))
    return path


def stock_of(name, kind=transformers.AutoModelForMaskedLM):
    return kind.from_pretrained(name).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def without_weights(name, part):
    kept = {key: tensor for key, tensor in weights(name).items() if part not in key}
    assert len(kept) < len(weights(name))
    save_file({key: tensor.clone() for key, tensor in kept.items()}, Path(name, "model.safetensors"))


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_masks_and_scores_are_stocks(family, tmp_path, capsys):
    name, texts = checkpoint(tmp_path / "model", family), texts_for(family)[:3]
    (stock, tokenizer), encoder = stock_of(name), mlmfast.Encoder.from_pretrained(name)
    inputs = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    states = [torch.cat(stock(ids, output_hidden_states=True).hidden_states, 2)[0] for ids in inputs]
    means, width = np.stack([rows.mean(0) for rows in states]), stock.config.hidden_size
    count = means.shape[1] // width
    np.testing.assert_allclose(encoder.embed(texts, layers=range(count), combine="concat"), means, **CLOSE)
    with pytest.raises(UsageError, match=f"from {-count} to {count - 1}"):
        encoder.embed(texts, layers=[count])
    np.testing.assert_allclose(encoder.embed(texts, pooling="cls")[1], states[1][0, -width:], **CLOSE)
    np.testing.assert_allclose(encoder.embed_words(texts)[2][-1].vector, states[2][-2, -width:], **CLOSE)
    (tmp_path / "a.txt").write_text("\n".join(texts))
    command(capsys, "embed", model=name, input=tmp_path / "a.txt", output=tmp_path / "a.npy", precision="fp32")
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), means[:, -width:], **CLOSE)

    ids = inputs[0][0]
    hidden = torch.eye(len(ids), dtype=torch.bool)[1:-1]
    scores = stock(torch.where(hidden, tokenizer.mask_token_id, ids)).logits[hidden].log_softmax(1)
    assert encoder.score(texts[0])[0] == pytest.approx(scores.gather(1, ids[1:-1, None]).sum().item(), rel=1e-4)
    masked = tokenizer(
        tokenizer.mask_token + ("" if family == "Esmc" else " ") + texts[0], return_tensors="pt"
    ).input_ids
    best = stock(masked).logits[0, 1].softmax(0).max(0)
    printed = command(capsys, "fill", f"[MASK] {texts[0]}", model=name, top_k=1, json=True, precision="fp32")
    expected = {"token": tokenizer.decode([int(best.indices)]), "score": pytest.approx(best.values.item(), rel=1e-4)}
    assert json.loads(printed) == [[expected]]


@pytest.mark.parametrize("family", FAMILIES)
def test_train_lowers_the_loss_that_evaluate_and_stock_give(family, tmp_path, capsys):
    name, texts, output = checkpoint(tmp_path / "model", family), texts_for(family), tmp_path / "out"
    data = text_file(tmp_path / "a.txt", texts)
    files = {"data": text_file(tmp_path / "b.txt", list(map(reversed_text, texts))), "eval_data": data}
    command(capsys, "train", model=name, **files, output=output, objective="mlm+sbo", **QUICK)
    for term in ("eval_mlm_loss", "eval_sbo_loss"):
        (_, before), (_, after) = metrics(output, term)
        assert after < before
    assert weights(output).keys() == weights(name).keys()

    stock, tokenizer = stock_of(output)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    masked = mlmfast.MaskSampler.from_tokenizer(tokenizer)(batch.input_ids, step=0)
    expected = stock(masked.input_ids, attention_mask=batch.attention_mask, labels=masked.labels).loss.item()
    scores = json.loads(command(capsys, "evaluate", model=output, data=data, json=True, precision="fp32"))
    assert scores["loss"] == pytest.approx(expected, rel=1e-4)
    if family != "Bert":
        refusal = command(capsys, "train", code=2, model=name, data=data, output=tmp_path / "no", objective="mlm+nsp")
        assert "needs BERT's next-sentence head" in refusal


@pytest.mark.parametrize("family", FAMILIES)
def test_from_scratch_with_a_new_tokenizer_keeps_the_length_and_agrees_on_special_ids(family, tmp_path):
    changes = {"type_vocab_size": 1, "pad_token_id": 1} if family in ("Roberta", "Camembert") else {}
    tiny_config(masked_lm(family), **changes).save_pretrained(tmp_path / "config")
    texts, output = texts_for(family), tmp_path / "out"
    data = (
        corpora.fasta(tmp_path / "a.fa", corpora.proteins())
        if family in OF_PROTEINS
        else corpora.corpus(tmp_path / "a")
    )
    size = 50 if family in OF_PROTEINS else 280
    options = QUICK | {"steps": 1, "from_scratch": True, "vocab_size": size, "masking": "word", "dropout": 0.25}
    mlmfast.train(tmp_path / "config", data, output, **options)

    stock, tokenizer = stock_of(output)
    assert stock.config.vocab_size == len(tokenizer) == size
    assert stock.config.pad_token_id == tokenizer.pad_token_id
    assert stock.get_input_embeddings().padding_idx == (None if family == "Esmc" else tokenizer.pad_token_id)
    assert getattr(stock.config, "mask_token_id", tokenizer.mask_token_id) == tokenizer.mask_token_id
    assert {module.p for module in stock.modules() if isinstance(module, torch.nn.Dropout)} <= {0.25}
    assert getattr(stock.config, "token_dropout", True) is True
    pair = tokenizer(*texts[:2], return_tensors="pt")
    assert tokenizer.unk_token_id not in pair.input_ids and stock(**pair).logits.isfinite().all()
    if family not in OF_PROTEINS:
        assert tokenizer.decode(tokenizer("Ação  é 東京!").input_ids, skip_special_tokens=True) == "Ação  é 東京!"
    limit = 62 if family in ("Roberta", "Camembert", "MPNet") else 63 if family == "XLMRoberta" else 64
    with pytest.raises(UsageError, match=f"but the limit is {limit - 2};"):
        mlmfast.Encoder.from_pretrained(output).fill("[MASK] " * 70)


def test_esmc_learns_a_new_vocabulary_that_survives_its_saving(tmp_path):
    name, data = checkpoint(tmp_path / "model", "Esmc"), corpora.fasta(tmp_path / "a.fa", corpora.proteins())
    mlmfast.train(name, data, tmp_path / "out", from_scratch=True, vocab_size=50, **QUICK)
    stock, tokenizer = stock_of(tmp_path / "out")
    protein = max(texts_for("Esmc"), key=len)
    assert stock.config.vocab_size == len(tokenizer) == 50 and len(tokenizer(protein).input_ids) < len(protein)


def test_a_fixed_padding_id_is_refused_for_ready_made_ids(tmp_path):
    tiny_config(transformers.MPNetForMaskedLM).save_pretrained(tmp_path / "config")
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    with pytest.raises(UsageError, match="always takes id 1 for padding, but the new tokenizer pads with 9"):
        mlmfast.train(tmp_path / "config", tmp_path / "a.jsonl", tmp_path / "out", from_scratch=True, vocab_size=9)


def test_from_scratch_takes_what_the_config_leaves_open_from_the_tokenizer(tmp_path):
    corpora.esm_tokenizer(tmp_path / "model").save_pretrained(tmp_path / "model")
    open_ones = dict.fromkeys(("vocab_size", "pad_token_id", "mask_token_id"))
    tiny_config(transformers.EsmForMaskedLM, **open_ones).save_pretrained(tmp_path / "model")
    data = corpora.fasta(tmp_path / "a.fa", corpora.proteins())
    mlmfast.train(tmp_path / "model", data, tmp_path / "out", from_scratch=True, **QUICK)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert [getattr(config, name) for name in open_ones] == [33, 1, 32]


def labelled(texts, family, task):
    if task == "tag":
        words = [list(text) if family in OF_PROTEINS else text.split() for text in texts]
        return [{"words": own, "tags": ["xy"[at % 2] for at in range(len(own))]} for own in words]
    pair = {"text_pair": texts[0]} if task == "classify" else {}
    return [{"text": text, "label": index % 2} | pair for index, text in enumerate(texts)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", ["classify", "regress", "tag"])
def test_finetune_then_predict_gives_stocks_answers(family, task, tmp_path, capsys):
    name, texts, output = checkpoint(tmp_path / "model", family), texts_for(family)[:6], tmp_path / "out"
    rows, others = labelled(texts, family, task), labelled(list(map(reversed_text, texts)), family, task)
    data = tmp_path / "a.jsonl"
    data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    ended = mlmfast.finetune(name, others, output, task=task, eval_data=data, **QUICK | {"steps": 2})
    scores = json.loads(command(capsys, "evaluate", model=output, data=data, json=True, precision="fp32"))
    assert scores["loss"] == pytest.approx(ended["loss"])

    answer = mlmfast.predict(output, data, precision="fp32")[1]
    if task == "tag":
        stock, tokenizer = stock_of(output, transformers.AutoModelForTokenClassification)
        last_word = stock(tokenizer(texts[1], return_tensors="pt").input_ids).logits[0, -2]
        expected = last_word.softmax(0).max()
    else:
        stock, tokenizer = stock_of(output, transformers.AutoModelForSequenceClassification)
        logits = stock(**tokenizer(texts[1], rows[1].get("text_pair"), return_tensors="pt")).logits[0]
        expected = logits[0] if task == "regress" else logits.softmax(0).max()
    found = answer["entities"][-1]["score"] if task == "tag" else answer["score"]
    np.testing.assert_allclose(found, expected, **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_spare_slots_of_a_fixed_shape_change_no_gradient(family):
    model = mlmfast.optimize(tiny_stock(getattr(transformers, f"{family}ForSequenceClassification")))
    loss, results = TaskLoss(owned(model), 32, Task.CLASSIFY), []
    examples = [Example(np.arange(4, 4 + length), label=length % 2) for length in (5, 8)]
    for shape in (None, Shape(32, 4, 32)):
        model.zero_grad()
        part = {name: tensor.to(DEVICE) for name, tensor in pack(examples, [0, 1], shape).items()}
        loss(loss.prepare(part, 0)[0]).sum().backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results, **CLOSE)


TWO_RANKS = """
import json, sys, torch, mlmfast
torch.distributed.init_process_group("gloo")
for command, options in json.loads(sys.argv[1]):
    getattr(mlmfast, command)(**options)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_train_models_with_parameters_that_get_no_gradient(tmp_path):
    esm, albert = checkpoint(tmp_path / "esm", "Esm"), checkpoint(tmp_path / "albert", "Albert")
    untied = {key: tensor.clone() for key, tensor in weights(albert).items()}  # as albert-base-v2's are
    untied["predictions.decoder.bias"] = untied["predictions.bias"] + 1
    save_file(untied, Path(albert, "model.safetensors"))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((own, len(own) % 2) for own in texts_for("Esm"))])
    runs = [
        ("train", {"model": esm, "data": corpora.fasta(tmp_path / "a.fa", corpora.proteins())}),
        ("train", {"model": albert, "data": corpora.corpus(tmp_path / "a.txt")}),
        ("finetune", {"model": esm, "data": str(tmp_path / "a.csv"), "task": "classify"}),
    ]
    runs = [(name, options | QUICK | {"device": "cpu", "log_every": 1}) for name, options in runs]
    shared = [(name, options | {"output": str(tmp_path / f"two{at}")}) for at, (name, options) in enumerate(runs)]
    (tmp_path / "ranks.py").write_text(TWO_RANKS)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output_of(*launcher, tmp_path / "ranks.py", json.dumps(shared))
    for at, (name, options) in enumerate(runs):
        getattr(mlmfast, name)(**options, output=tmp_path / f"one{at}")
        np.testing.assert_allclose(metrics(tmp_path / f"two{at}"), metrics(tmp_path / f"one{at}"), **CLOSE)


def test_a_checkpoint_may_lack_what_no_command_reads_and_nothing_else(tmp_path):
    name = checkpoint(tmp_path, "Esm")
    expected = mlmfast.Encoder.from_pretrained(name).score("MKTAY")
    without_weights(name, "esm.contact_head.")
    without_weights(name, ".inv_freq")
    assert mlmfast.Encoder.from_pretrained(name).score("MKTAY") == pytest.approx(expected)
    without_weights(name, "esm.encoder.emb_layer_norm_after.")
    with pytest.raises(UsageError, match=r"its weights lack esm\.encoder\.emb_layer_norm_after"):
        mlmfast.Encoder.from_pretrained(name)


def test_a_discriminator_embeds_and_trains_but_fills_no_mask(tmp_path, caplog):
    name = corpora.checkpoint(tmp_path / "model", transformers.ElectraForPreTraining)
    (stock, tokenizer), encoder = stock_of(name, transformers.AutoModel), mlmfast.Encoder.from_pretrained(name)
    expected = stock(**tokenizer("ba be", return_tensors="pt")).last_hidden_state.mean(1)
    np.testing.assert_allclose(encoder.embed("ba be"), expected, **CLOSE)
    with pytest.raises(UsageError, match="has no masked-language-model head"):
        encoder.fill("ba [MASK]")
    mlmfast.train(name, corpora.corpus(tmp_path / "a.txt"), tmp_path / "out", **QUICK)
    assert "lacks a head for mlm" in caplog.text
    assert mlmfast.Encoder.from_pretrained(tmp_path / "out").fill("ba [MASK]")


@pytest.mark.parametrize("family", ["Esm", "DebertaV2", "NomicBert"])
def test_a_model_without_a_position_table_reads_longer_texts_when_asked(family, tmp_path):
    name, text = checkpoint(tmp_path, family), " ".join(texts_for(family)[:14])
    stock, tokenizer = stock_of(name, transformers.AutoModel)
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert ids.shape[1] > stock.config.max_position_embeddings
    found = mlmfast.Encoder.from_pretrained(name, max_length=512).embed(text)
    np.testing.assert_allclose(found, stock(ids).last_hidden_state.mean(1), **CLOSE)
    with pytest.warns(UserWarning, match="cut to 64 tokens"):
        mlmfast.Encoder.from_pretrained(name).embed(text)


def test_rotary_frequencies_that_follow_the_length_keep_the_limit(tmp_path):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1000.0}
    name = corpora.checkpoint(tmp_path, transformers.NomicBertForMaskedLM, rope_parameters=dynamic)
    with pytest.raises(UsageError, match="--max-length is 65, but the model's limit is 64"):
        mlmfast.Encoder.from_pretrained(name, max_length=65)


def test_a_tokenizer_with_no_unknown_token_and_none_before_the_text(tmp_path):
    """As one made for a decoder may be."""
    name, backend = checkpoint(tmp_path / "model", "EuroBert"), corpora.tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing("$A [SEP]", "$A [SEP] $B:1", [("[SEP]", 3)])
    roles = {"pad_token": "[SEP]", "eos_token": "[SEP]", "mask_token": "[MASK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(name)
    (tmp_path / "a.conll").write_text("ba x\n\u200b y\nbe y\n", encoding="utf-8")
    mlmfast.finetune(name, tmp_path / "a.conll", tmp_path / "tagger", task="tag", **QUICK)
    assert len(mlmfast.predict(tmp_path / "tagger", tmp_path / "a.conll")[0]["tags"]) == 3
    with pytest.raises(UsageError, match="needs a special token at each end"):
        mlmfast.train(name, corpora.corpus(tmp_path / "a.txt"), tmp_path / "out", objective="mlm+sbo")
