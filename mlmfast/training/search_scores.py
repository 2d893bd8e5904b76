"""How well an embedder or a reranker orders texts."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import torch

from mlmfast.inference.scores import correlations
from mlmfast.labels.matches import Match
from mlmfast.training.contrast import Rows, order_loss, ranking_loss
from mlmfast.training.state import Scores

Embed = Callable[[list[str], bool], np.ndarray]  # texts, and whether they are queries
OF_SCORED_PAIRS, OF_QUERIES = ("spearman", "pearson"), ("ndcg_at_10", "recall_at_10")
_DEPTH, _ROWS_FOR_A_LOSS, _CANDIDATES_TO_RERANK = 10, 32, 100
_DISCOUNTS = 1 / np.log2(np.arange(_DEPTH) + 2)


def embedder_scores(matches: Sequence[Match], embed: Embed, more_documents: Sequence[str] = ()) -> Scores:
    """Each query is searched for among all the different documents. The loss is of 32 rows at a time."""
    queries, documents = _numbered(matches, slice(0, 1)), _numbered(matches, slice(1, None))
    for text in more_documents:
        documents.setdefault(text, len(documents))
    by_query, by_document = _of_length_one(embed(list(queries), True)), _of_length_one(embed(list(documents), False))
    query_rows = np.array([queries[match.texts[0]] for match in matches])
    document_rows = np.array([[documents[text] for text in match.texts[1:]] for match in matches])
    vectors = np.concatenate([by_query[query_rows][:, None], by_document[document_rows]], 1)
    loss = {"loss": _mean_loss(matches, torch.from_numpy(vectors))}
    if matches[0].score is not None:
        cosines = (vectors[:, 0] * vectors[:, 1]).sum(1)
        return loss | correlations([match.score or 0.0 for match in matches], cosines.tolist())
    fitting = _fitting(matches, documents)
    results = [_found(by_document @ by_query[row], fitting[query]) for query, row in queries.items()]
    return loss | _mean_of(results) | {"documents": len(documents)}


def reranker_scores(matches: Sequence[Match], score: Callable[[list[tuple[str, str]]], np.ndarray]) -> Scores:
    """A query's candidates are its own documents, and the same random others each time, to 100 in all."""
    if matches[0].score is not None:
        scores = score([(match.texts[0], match.texts[1]) for match in matches])
        return dict(correlations([match.score or 0.0 for match in matches], scores.tolist()))
    documents = _numbered(matches, slice(1, None))
    texts, fitting, own, results = list(documents), _fitting(matches, documents), dict[str, set[int]](), []
    for match in matches:
        own.setdefault(match.texts[0], set()).update(documents[text] for text in match.texts[1:])
    for query, rows in own.items():
        others = random.Random(query).sample(range(len(texts)), min(_CANDIDATES_TO_RERANK, len(texts)))
        candidates = list(dict.fromkeys([*sorted(rows), *others]))[: max(_CANDIDATES_TO_RERANK, len(rows))]
        scores = score([(query, texts[row]) for row in candidates])
        results.append(_found(scores, [candidates.index(row) for row in fitting[query]]))
    return _mean_of(results)


def _numbered(matches: Sequence[Match], columns: slice) -> dict[str, int]:
    different = dict.fromkeys(text for match in matches for text in match.texts[columns])
    return {text: number for number, text in enumerate(different)}


def _of_length_one(vectors: np.ndarray) -> np.ndarray:
    return torch.nn.functional.normalize(torch.from_numpy(vectors)).numpy()


def _fitting(matches: Sequence[Match], documents: dict[str, int]) -> dict[str, list[int]]:
    found: dict[str, set[int]] = {}
    for match in matches:
        found.setdefault(match.texts[0], set()).add(documents[match.texts[1]])
    return {query: sorted(rows) for query, rows in found.items()}


def _found(scores: np.ndarray, fitting: list[int]) -> tuple[float, float]:
    """nDCG and recall. Of equal scores, those that do not fit come first, so constant scores find nothing."""
    best_first = np.sort(scores[fitting])[::-1][:_DEPTH]
    ranks = np.arange(len(best_first)) + (np.delete(scores, fitting) >= best_first[:, None]).sum(1)
    ranks = ranks[ranks < _DEPTH]
    return float(_DISCOUNTS[ranks].sum() / _DISCOUNTS[: len(best_first)].sum()), len(ranks) / len(fitting)


def _mean_of(results: list[tuple[float, float]]) -> Scores:
    return dict(zip(OF_QUERIES, np.mean(results, 0).tolist(), strict=True)) | {"queries": len(results)}


def _mean_loss(matches: Sequence[Match], vectors: torch.Tensor) -> float:
    numbers = _numbered(matches, slice(None))
    keys = torch.tensor([[numbers[text] for text in match.texts] for match in matches], device="cpu")
    scores = torch.tensor([match.score or 0.0 for match in matches], device="cpu")
    of_batch = ranking_loss if matches[0].score is None else order_loss
    used, losses = torch.ones_like(scores, dtype=torch.bool), []
    for first in range(0, len(matches), _ROWS_FOR_A_LOSS):
        batch = slice(first, first + _ROWS_FOR_A_LOSS)
        losses.append(of_batch(vectors[batch], Rows(keys[batch], scores[batch], used[batch])))
    return float(torch.stack(losses).mean())
