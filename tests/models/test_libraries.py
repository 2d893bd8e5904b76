"""Real checkpoints through pipelines and sentence-transformers; accelerate, DDP and FSDP on two processes."""

import json

import pytest
import torch
import transformers

import mlmfast
from mlmfast.cli.demo_run import paragraphs
from tests.helpers.support import (
    DEVICE,
    SMALL_MODEL,
    assert_same_output,
    assert_within_tolerance,
    downloading,
    load_pretrained,
    output_of,
    with_ours,
)

pytestmark = pytest.mark.filterwarnings("error:mlmfast")
TEXTS = ["Ada Lovelace wrote to Charles Babbage from London.", "The United Nations met in New York City in May.", "No."]


def assert_same_answers(found, expected):
    """Lists of records whose scores may differ by rounding."""
    found, expected = (
        [own for part in x for own in (part if isinstance(part, list) else [part])] for x in (found, expected)
    )
    assert len(found) > 2
    assert_same_output(*(torch.tensor([float(own.pop("score")) for own in x]) for x in (found, expected)))
    assert found == expected


@pytest.mark.parametrize(
    ("task", "name", "inputs", "options"),
    [
        ("token-classification", "dslim/bert-base-NER", TEXTS, {"aggregation_strategy": "simple"}),
        (
            "text-classification",
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            [{"text": "Who wrote to Babbage?", "text_pair": text} for text in TEXTS],
            {"function_to_apply": "none"},
        ),
        ("fill-mask", SMALL_MODEL, ["Paris is the [MASK] of France.", "A [MASK].", "It is a [MASK] day."], {}),
    ],
    ids=["tokens", "pairs", "masks"],
)
def test_pipelines(task, name, inputs, options, launched):
    with downloading(name):
        pipeline = transformers.pipeline(task, name, device=DEVICE, batch_size=3, **options)
    expected = pipeline(inputs)
    fast = transformers.pipeline(
        task, mlmfast.optimize(pipeline.model), tokenizer=name, device=DEVICE, batch_size=3, **options
    )
    assert_same_answers(fast(inputs), expected)
    assert launched["pack"] == 1


@torch.no_grad()
def test_a_question_answering_checkpoint(launched):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    stock, tokenizer = load_pretrained(name, transformers.AutoModelForQuestionAnswering)
    batch = tokenizer(["Where did she write from?", "Who met?", "Yes?"], TEXTS, padding=True, return_tensors="pt").to(
        DEVICE
    )
    expected, output = (model(**batch) for model in with_ours(stock))
    for side in ("start_logits", "end_logits"):
        assert_same_output(output[side], expected[side])
    assert tokenizer.decode(
        batch.input_ids[0, output.start_logits[0].argmax() : output.end_logits[0].argmax() + 1]
    ).endswith("London")
    assert launched["pack"] == 1


def sentence_models(name):
    from sentence_transformers import SentenceTransformer

    with downloading(name):
        config = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        stock, ours = with_ours(SentenceTransformer(name, device=str(DEVICE), config_kwargs=config))
    stock[0].auto_model.set_use_kernels(False)  # To train on a card, it would download some.
    return stock, ours


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_sentence_transformers_encodes(name, launched):
    models = sentence_models(f"sentence-transformers/{name}")
    expected, vectors = (
        model.encode(TEXTS + paragraphs()[:5], batch_size=4, convert_to_tensor=True) for model in models
    )
    assert_same_output(vectors, expected)
    assert launched["pack"] == 2


def test_sentence_transformers_trains(tmp_path, launched):
    datasets = pytest.importorskip("datasets")
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from mlmfast.reference.tolerance import gradient_shares
    from tests.helpers.trainers import FirstGradients

    texts, found = paragraphs()[:8], []
    pairs = datasets.Dataset.from_dict(
        {"anchor": [text[:40] for text in texts], "positive": [text[40:140] for text in texts]}
    )
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "save_strategy": "no", "use_cpu": DEVICE.type == "cpu"}
    for model in sentence_models(SMALL_MODEL):
        arguments = SentenceTransformerTrainingArguments(tmp_path, dataloader_pin_memory=False, **options)
        trainer = SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model))
        trainer.add_callback(first := FirstGradients())
        launched.clear()
        found.append((torch.tensor(trainer.train().training_loss), first.found))
    assert_same_output(found[1][0], found[0][0])
    assert_within_tolerance(gradient_shares(found[1][1], found[0][1]))
    assert launched["pack"] >= 2


@pytest.mark.host
@pytest.mark.slow
def test_two_processes_equal_one(tmp_path):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tests.two_ranks", str(tmp_path)]
    output_of("-m", "torch.distributed.run", *options, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    shares = json.loads((tmp_path / "shares.json").read_text())
    assert len(shares) == 18
    assert_within_tolerance(shares)
