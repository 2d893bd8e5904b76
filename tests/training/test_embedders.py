"""`finetune --task embed` beside sentence-transformers' losses, and `evaluate` for search."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from sklearn.metrics import ndcg_score

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.labels.matches import Match, read_matches, split
from mlmfast.readers.inputs import as_inputs
from mlmfast.settings import LabelOptions
from mlmfast.training import embedders
from mlmfast.training.contrast import EmbeddingLoss, Rows, ranking_loss
from mlmfast.training.search_scores import embedder_scores
from mlmfast.training.step import TrainingStep
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics, weights
from tests.helpers.runs import DROPOUT, assert_same_run, stopped_at
from tests.helpers.sentence_models import sentence_checkpoint
from tests.helpers.support import DEVICE, fast_path_only, output_of

COLUMNS = {
    "pairs": ("query", "positive"),
    "triplets": ("query", "positive", "negative"),
    "scored": ("query", "positive", "score"),
}


def rows_of(kind, count=12, seed=0):
    """A text fits a query that has its first words."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        words, shared = rng.sample(corpora.STEMS, 12), rng.randint(0, 3) if kind == "scored" else 3
        row = {"query": words[:3], "positive": words[3 - shared : rng.randint(4, 8)], "negative": words[9:]}
        row = {name: " ".join(own) for name, own in row.items()} | {"score": shared / 3}
        rows.append({name: row[name] for name in COLUMNS[kind]})
    return rows


@pytest.fixture
def embed(options):
    given = {name: options[name] for name in ("model", "output", "precision")}
    return given | {"task": "embed", "data": rows_of("pairs"), "steps": 1, "warmup": 0, "log_every": 1, "lr": 1e-3}


@pytest.fixture
def gradients(monkeypatch):
    """Of each step, before its update."""
    noted, update = [], TrainingStep._update

    def noting(step):
        noted.append({name: own.grad.clone() for name, own in step.loss.named_parameters() if own.grad is not None})
        update(step)

    monkeypatch.setattr(TrainingStep, "_update", noting)
    return noted


def with_modules(model, folder, pooling):
    """A prompt that is not pooled, and a Dense module."""
    parts = [modules.Transformer(model), modules.Pooling(48, pooling, include_prompt=False), modules.Dense(48, 16)]
    prompts = {"query": "ku ko ", "document": "mi "}
    SentenceTransformer(modules=[*parts, modules.Normalize()], prompts=prompts, device="cpu").save(str(folder))
    return str(folder)


@pytest.mark.parametrize("micro_batch_tokens", [None, 40], ids=["whole", "in parts"])
@pytest.mark.parametrize(("kind", "pooling"), [("pairs", None), ("triplets", "mean"), ("scored", "cls")])
def test_the_loss_and_the_gradients_are_sentence_transformers(
    embed, gradients, tmp_path, kind, pooling, micro_batch_tokens
):
    rows = rows_of(kind)
    name = embed["model"] if pooling is None else with_modules(embed["model"], tmp_path / "modules", pooling)
    with fast_path_only():
        mlmfast.finetune(
            **embed | {"model": name, "data": rows}, dropout=0, micro_batch_tokens=micro_batch_tokens, graph=False
        )

    theirs = SentenceTransformer(name, device=str(DEVICE)).eval()
    features = []
    for column in [own for own in COLUMNS[kind] if own != "score"]:
        prompt = theirs.prompts.get("query" if column == "query" else "document")
        batch = theirs.preprocess([row[column] for row in rows], prompt=prompt)
        features.append({key: own.to(DEVICE) if torch.is_tensor(own) else own for key, own in batch.items()})
    loss = losses.CoSENTLoss(theirs) if kind == "scored" else losses.MultipleNegativesRankingLoss(theirs)
    expected = loss(features, torch.tensor([row.get("score", 0.0) for row in rows], device=DEVICE))
    expected.backward()
    assert metrics(embed["output"]) == [(1, pytest.approx(expected.item(), rel=1e-5))]
    wanted = {
        f"model.{name}": own.grad for name, own in theirs[0].auto_model.named_parameters() if own.grad is not None
    }
    if pooling is not None:
        wanted |= {f"after_pooling.0.{name}": own.grad for name, own in theirs[2].named_parameters()}
    torch.testing.assert_close(
        gradients[0], wanted, atol=1e-5 * max(own.abs().max().item() for own in wanted.values()), rtol=1e-4
    )


def test_both_passes_over_a_part_have_the_same_dropout(embed, backend, monkeypatch):
    seen, forward = {False: [], True: []}, EmbeddingLoss.forward

    def noting(self, inputs, vectors_alone=False):
        result = forward(self, inputs, vectors_alone)
        if vectors_alone:
            seen[torch.is_grad_enabled()].append(result.detach())
        return result

    monkeypatch.setattr(EmbeddingLoss, "forward", noting)
    mlmfast.finetune(**embed | {"data": rows_of("pairs", 4)}, dropout=0.5, micro_batch_tokens=30)
    assert len(seen[True]) == 2
    torch.testing.assert_close(seen[False], seen[True])


@pytest.mark.host
def test_a_copy_of_a_fitting_text_or_of_the_query_is_no_negative():
    keys = torch.tensor([[1, 10], [2, 10], [1, 11], [3, 1], [4, 12], [0, 0]])
    vectors = torch.nn.functional.normalize(torch.randn(6, 2, 8), dim=2)
    logits = 20 * vectors[:, 0] @ vectors[:, 1].T
    candidates = [[0, 4], [1, 2, 3, 4], [2, 4], [3, 0, 1, 2, 4], [4, 0, 1, 2, 3]]
    expected = torch.stack([-logits[row, own].log_softmax(0)[0] for row, own in enumerate(candidates)]).mean()
    torch.testing.assert_close(ranking_loss(vectors, Rows(keys, torch.zeros(6), torch.arange(6) < 5)), expected)


@pytest.mark.host
def test_copies_are_found_by_their_tokens(embed):
    rows = [{"query": query, "positive": text} for query, text in (("ba", "ko ku"), ("be", "KO  ku"))]
    mlmfast.finetune(**embed | {"data": rows}, document_prompt="mi ")
    assert metrics(embed["output"]) == [(1, 0)]


@pytest.mark.parametrize("kind", ["triplets", "scored"])
def test_it_learns_keeps_the_modules_and_prompts_and_is_scored_alike_afterwards(embed, tmp_path, capsys, kind):
    held_out = tmp_path / "held.jsonl"
    held_out.write_text("".join(f"{json.dumps(row)}\n" for row in rows_of(kind, 40, seed=1)))
    embed |= {"model": with_modules(embed["model"], tmp_path / "modules", "mean"), "data": rows_of(kind, 400)}
    scores = mlmfast.finetune(**embed | {"steps": 25, "lr": 3e-3}, eval_data=held_out, query_prompt="na ")
    headline = "spearman" if kind == "scored" else "ndcg_at_10"
    assert scores[headline] > metrics(embed["output"], f"eval_{headline}")[0][1] + 0.1
    again = json.loads(command(capsys, "evaluate", model=embed["output"], data=held_out, json=True, precision="fp32"))
    assert {"step": 25} | again == pytest.approx(scores, abs=1e-3)
    theirs = SentenceTransformer(str(embed["output"]), device="cpu")
    assert theirs.prompts == {"query": "na ", "document": "mi "}
    ours = mlmfast.Encoder.from_pretrained(embed["output"]).embed("ba be", prompt_name="query")
    np.testing.assert_allclose(ours, theirs.encode_query(["ba be"]), atol=1e-5)


@pytest.mark.host
@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, ("ku ", "")), ({"query_prompt": "ba "}, ("ba ", "")), ({"document_prompt": "mi "}, ("ku ", "mi "))],
)
def test_the_prompts_and_the_length_that_were_trained_with_are_saved(
    embed, tmp_path, capsys, monkeypatch, given, expected
):
    seen, frame = [], embedders._examples
    monkeypatch.setattr(
        embedders, "_examples", lambda rows, prompts, cutter: seen.extend(prompts) or frame(rows, prompts, cutter)
    )
    embed["model"] = sentence_checkpoint(tmp_path / "first", pooling_mode_mean_tokens=True)
    mlmfast.finetune(**embed, **given, max_length=40)
    theirs = SentenceTransformer(str(embed["output"]), device="cpu")
    assert (
        tuple(seen) == expected == (theirs.prompts["query"], theirs.prompts["document"]) and theirs.max_seq_length == 40
    )
    command(
        capsys, "embed", model=embed["output"], input=tmp_path / "a.txt", output=tmp_path / "v.npy", chunk_tokens=20
    )
    assert json.loads((tmp_path / "v.origin.json").read_text())["prompt"] == expected[1]


@pytest.mark.host
def test_a_plain_checkpoint_becomes_one_that_sentence_transformers_loads_and_a_run_resumes(
    embed, tmp_path, monkeypatch
):
    embed |= {"data": rows_of("pairs", 60), "steps": 6, "batch_size": 8, "save_every": 2, "micro_batch_tokens": 50}
    stopped_at(monkeypatch, 4, mlmfast.finetune, **embed)
    scores = mlmfast.finetune(**embed, resume=True)
    assert (scores["queries"], scores["documents"]) == (3, 60)
    mlmfast.finetune(**embed | {"output": tmp_path / "whole"})
    assert_same_run(embed["output"], tmp_path / "whole")
    theirs = SentenceTransformer(str(embed["output"]), device="cpu").encode(["ba be", "ko"])
    np.testing.assert_allclose(
        mlmfast.Encoder.from_pretrained(embed["output"]).embed(["ba be", "ko"]), theirs, atol=1e-5
    )


@pytest.mark.host
@pytest.mark.slow
@pytest.mark.parametrize("micro_batch_tokens", [4096, 10])
def test_negatives_are_gathered_over_ranks(embed, tmp_path, micro_batch_tokens):
    (data := tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows_of("triplets", 15)))
    embed |= {"data": data, "steps": 4, "batch_size": 7, "dropout": 0, "device": "cpu"}
    mlmfast.finetune(**embed)
    shared = embed | {"output": tmp_path / "shared", "micro_batch_tokens": micro_batch_tokens}
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output_of(*launcher, "-m", "mlmfast", *corpora.arguments("finetune", **shared))
    for name in ("loss", "grad_norm"):
        assert dict(metrics(shared["output"], name)) == pytest.approx(dict(metrics(embed["output"], name)), rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["triplets", "scored"])
def test_on_a_card_a_step_is_a_graph_with_the_eager_result(embed, tmp_path, monkeypatch, kind):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    embed |= {"data": rows_of(kind, 14), "steps": 5, "batch_tokens": 192, "max_length": 16, "dropout": 0}
    mlmfast.finetune(**embed)
    mlmfast.finetune(**embed | {"output": tmp_path / "eager"}, graph=False)
    assert len(replays) == 4
    assert dict(metrics(embed["output"])) == pytest.approx(dict(metrics(tmp_path / "eager")), rel=1e-4)
    assert weights(embed["output"]).keys() == weights(tmp_path / "eager").keys()


@pytest.mark.host
def test_ndcg_and_recall_are_scikit_learns_and_ties_count_against():
    rng = np.random.default_rng(0)
    matches = [Match("", (f"q{number % 9}", f"d{number}"), None) for number in range(40)]
    vectors = {text: rng.normal(size=6).astype(np.float32) for match in matches for text in match.texts}
    scores = embedder_scores(matches, lambda texts, _: np.stack([vectors[text] for text in texts]))
    unit = {text: own / np.linalg.norm(own) for text, own in vectors.items()}
    cosines = np.array([[unit[f"q{query}"] @ unit[f"d{text}"] for text in range(40)] for query in range(9)])
    fits = np.arange(40) % 9 == np.arange(9)[:, None]
    found = np.take_along_axis(fits, np.argsort(-cosines)[:, :10], 1).sum(1)
    assert scores["ndcg_at_10"] == pytest.approx(ndcg_score(fits, cosines, k=10))
    assert scores["recall_at_10"] == pytest.approx((found / fits.sum(1)).mean())
    assert embedder_scores(matches, lambda texts, _: np.ones((len(texts), 1), np.float32))["recall_at_10"] == 0


@pytest.mark.host
def test_a_reranker_is_scored_on_queries_with_their_documents(tmp_path, capsys):
    model = corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification, num_labels=1, **DROPOUT)
    rows = rows_of("triplets", 9)
    (data := tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    scores = json.loads(command(capsys, "evaluate", model=model, data=data, role="reranker", json=True))
    encoder, texts = (
        mlmfast.Encoder.from_pretrained(model),
        [row[name] for name in ("positive", "negative") for row in rows],
    )
    ranks = np.array(
        [[own.index for own in encoder.rerank(row["query"], texts)].index(at) for at, row in enumerate(rows)]
    )
    expected = {
        "ndcg_at_10": ((ranks < 10) / np.log2(ranks + 2)).mean(),
        "recall_at_10": (ranks < 10).mean(),
        "queries": 9,
    }
    assert scores == pytest.approx(expected)


@pytest.mark.host
@pytest.mark.parametrize(
    ("content", "given", "expected"),
    [
        ("id,answer,question\n1,It is b.,Is it a?\n", {}, (("Is it a?", "It is b."), None)),
        ("A man sings.,A man talks.,2.5\nA cat eats.,A dog runs.,0\n", {}, (("A man sings.", "A man talks."), 2.5)),
        (
            "x,y,z,w\nOne a.,Two b.,Three c.,4\n",
            {"text_column": "y", "pair_column": "x", "negative_column": "z"},
            (("Two b.", "One a.", "Three c."), None),
        ),
        ("query,positive,fits\nOne a.,Two b.,no\n", {}, "the roles of 'query', 'positive', 'fits' are not clear"),
        ("sentence1,sentence2,label\nOne a.,Two b.,neutral\n", {}, "a.csv:2: the score is not a number"),
        ("query,answer,passage\nOne a.,Two b.,Three c.\n", {}, "the pair could be 'answer' or 'passage'"),
        ("query,positive,score\nOne a.,Two b.,1\nThree c.,Four d.,1\n", {}, "every score is 1"),
        ("query,positive,negative,score\nOne a.,Two b.,Three c.,1\n", {}, "both negatives and scores"),
        ("sentence1,sentence2,label\nOne a.,Two b.,2\nThree c.,Four d.,0\n", {}, "may be classes, as of entailment"),
        (
            "sentence1,sentence2,label\nOne a.,Two b.,2\nThree c.,Four d.,0\n",
            {"label_column": "label"},
            (("One a.", "Two b."), 2),
        ),
        ("query,positive\nOne a.,Two b.\n", {"skip_label": "a"}, "--skip-label is for classes and tags"),
        ("query,positive\n", {}, "holds no pair of texts"),
    ],
)
def test_columns(tmp_path, content, given, expected):
    (tmp_path / "a.csv").write_text(content)
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            read_matches([tmp_path / "a.csv"], LabelOptions(**given))
    else:
        assert read_matches([tmp_path / "a.csv"], LabelOptions(**given))[0][1:] == expected


@pytest.mark.host
def test_a_query_is_on_one_side_and_no_held_out_pair_is_trained_on():
    rows = [{"query": f"q {number % 100}", "positive": f"d {number}"} for number in range(300)]
    kept, held = split(read_matches(as_inputs(rows, "data"), LabelOptions()))
    assert len(held) == 15 and not {own.texts[0] for own in held} & {own.texts[0] for own in kept}
    both_ways = [*kept, *held, *(Match("", own.texts[::-1], None) for own in [*kept, *held])]
    trained, scored = split(both_ways)
    assert len(trained) < len(both_ways) and len(scored) < len(both_ways) - len(trained)
    assert not {frozenset(own.texts) for own in scored} & {frozenset(own.texts) for own in trained}
