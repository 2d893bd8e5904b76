"""What each endpoint answers. It gets a request's body, and gives what becomes the JSON of the response."""

import base64
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

from mlmfast.errors import UsageError
from mlmfast.inference.answers import relevance_of
from mlmfast.inference.batching import numbered_records
from mlmfast.inference.encoder import Encoder
from mlmfast.inference.vectors import ALWAYS_KNOWN_PROMPTS, VectorOptions
from mlmfast.readers.records import Record
from mlmfast.serving import requests
from mlmfast.serving.batcher import Batcher, Work
from mlmfast.serving.refusals import Refusal, invalid
from mlmfast.serving.work import Embedding, Predicting, Reranking, Vector
from mlmfast.settings import LongTexts, ServeSettings, Task


class Reply(NamedTuple):
    content: Any
    cut_texts: int = 0


def can_embed(encoder: Encoder) -> bool:
    return encoder._task_model is None


def can_predict(encoder: Encoder) -> bool:
    return encoder._task_model is not None and encoder._task_model.task is not Task.TAG


def can_rerank(encoder: Encoder) -> bool:
    try:
        relevance_of(encoder._learner())
    except UsageError:
        return False
    return getattr(encoder._model.config, "takes_pairs", True)


def _is_made_to_rerank(encoder: Encoder) -> bool:
    """Two classes may as well be two sentiments, unless `finetune` has recorded that they are of pairs."""
    return can_rerank(encoder) and getattr(encoder._model.config, "takes_pairs", len(encoder._learner().labels) == 1)


class Endpoints:
    def __init__(self, encoders: dict[str, Encoder], batcher: Batcher, settings: ServeSettings) -> None:
        self._encoders, self._batcher, self._settings, self._started = encoders, batcher, settings, int(time.time())
        self._rerankers = [name for name, encoder in encoders.items() if _is_made_to_rerank(encoder)]

    async def models(self, body: bytes) -> Reply:
        facts = {"object": "model", "created": self._started, "owned_by": "mlmfast"}
        return Reply({"object": "list", "data": [{"id": name} | facts for name in self._encoders]})

    async def embeddings(self, body: bytes) -> Reply:
        request = requests.parsed(requests.Embeddings, body)
        name, encoder = self._chosen(request.model, can_embed, "embed")
        texts = requests.texts_in(request.input, "input")
        vectors = await self._vectors(encoder, texts, request, None, self._settings.long_texts)

        def shown(vector: Vector) -> Any:
            if request.encoding_format == "base64":
                return base64.b64encode(vector.numbers.astype("<f4").tobytes()).decode()
            return vector.numbers

        data = [
            {"object": "embedding", "index": index, "embedding": shown(vector), "truncated": vector.is_cut}
            for index, vector in enumerate(vectors)
        ]
        tokens = sum(vector.tokens for vector in vectors)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return Reply({"object": "list", "data": data, "model": name, "usage": usage}, _cut_among(vectors))

    async def embed(self, body: bytes) -> Reply:
        request = requests.parsed(requests.Embed, body)
        _, encoder = self._chosen(request.model, can_embed, "embed")
        texts = requests.texts_in(request.inputs, "inputs")
        vectors = await self._vectors(encoder, texts, request, request.normalize, self._long_texts(request, encoder))
        return Reply([vector.numbers for vector in vectors], _cut_among(vectors))

    async def rerank(self, body: bytes) -> Reply:
        request = requests.parsed(requests.Rerank, body)
        _, encoder = self._chosen(request.model or next(iter(self._rerankers), None), can_rerank, "rerank")
        texts = requests.texts_in(request.texts, "texts")
        if len(request.query) * len(texts) > 10 * self._settings.max_request_bytes:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "the query is too long for so many texts", "query")
        pairs = [Record(f"text {index}", request.query, text) for index, text in enumerate(texts)]
        found = await self._results(Reranking(encoder, self._long_texts(request, encoder)), pairs)
        ranks = []
        for index, own in sorted(enumerate(found), key=lambda pair: (pair[1].score, pair[1].logit), reverse=True):
            rank = {"index": index, "score": own.logit if request.raw_scores else own.score, "truncated": own.is_cut}
            ranks.append(rank | {"text": texts[index]} if request.return_text else rank)
        return Reply(ranks, _cut_among(found))

    async def predict(self, body: bytes, is_always_a_batch: bool = False) -> Reply:
        request = requests.parsed(requests.Predict, body)
        classifiers = (name for name, own in self._encoders.items() if can_predict(own) and name not in self._rerankers)
        _, encoder = self._chosen(request.model or next(classifiers, None), can_predict, "predict")
        sequences, is_batch = requests.sequences_in(request.inputs)
        if len(set(map(len, sequences))) > 1:
            raise invalid("inputs holds both pairs and single texts; send one kind", "inputs")
        records = [
            Record(f"text {index}", own[0], own[1] if len(own) == 2 else None) for index, own in enumerate(sequences)
        ]
        work = Predicting(encoder, self._long_texts(request, encoder), of_pairs=len(sequences[0]) == 2)
        found, labels = await self._results(work, records), encoder._learner().labels
        parameters = request.parameters or requests.Parameters()
        is_raw = request.raw_scores or parameters.function_to_apply == "none"
        predictions = []
        for own in found:
            pairs = sorted(zip(own.logits if is_raw else own.scores, labels, strict=True), key=lambda pair: -pair[0])
            predictions.append([{"label": label, "score": score} for score, label in pairs[: parameters.top_k]])
        return Reply(predictions if is_batch or is_always_a_batch else predictions[0], _cut_among(found))

    async def root(self, body: bytes) -> Reply:
        """Where `InferenceClient` sends when it is given the server's address. By default the first model answers."""
        _, encoder = self._chosen(requests.parsed(requests.ForAModel, body).model, lambda encoder: True, "answer")
        if can_embed(encoder):
            return await self.embed(body)
        return await self.predict(body, is_always_a_batch=True)

    def _chosen(self, name: str | None, is_able: Callable[[Encoder], bool], verb: str) -> tuple[str, Encoder]:
        """Without a name, the first that is able."""
        for own, encoder in self._encoders.items():
            if name in (None, own) and is_able(encoder):
                return own, encoder
        able = [own for own, encoder in self._encoders.items() if is_able(encoder)]
        cause = f"the models that can {verb} here are {', '.join(able)}" if able else f"no model here can {verb}"
        raise Refusal(HTTPStatus.NOT_FOUND, cause, "model", "model_not_found")

    def _long_texts(self, request: requests.OfTei, encoder: Encoder) -> LongTexts:
        side = encoder._framer.tokenizer.truncation_side
        if (request.truncation_direction or side).lower() != side:
            raise invalid(f"this model's texts are cut on the {side}", "truncation_direction")
        usual = self._settings.long_texts
        uncut = LongTexts.WINDOWS if usual is LongTexts.WINDOWS else LongTexts.REFUSE
        return {None: usual, True: LongTexts.CUT, False: uncut}[request.truncate]

    async def _vectors(
        self,
        encoder: Encoder,
        texts: list[str],
        request: requests.Embeddings | requests.Embed,
        normalize: bool | None,
        long_texts: LongTexts,
    ) -> list[Vector]:
        if normalize is None and request.dimensions is not None and encoder._defaults.normalize:
            normalize = True  # Both APIs keep a shortened vector at length 1.
        prompts = dict.fromkeys(ALWAYS_KNOWN_PROMPTS, "") | (encoder._defaults.prompts or {})
        if request.prompt_name not in (None, *prompts):
            raise invalid(f"the model has no prompt of that name; it has {', '.join(prompts)}", "prompt_name")
        options = VectorOptions(
            normalize=normalize,
            prompt=None if request.prompt_name is None else prompts[request.prompt_name],
            long_texts=long_texts,
        )
        if request.dimensions is not None:
            if request.dimensions > (width := encoder._embedder(options).width):
                raise invalid(f"dimensions is too large; the vectors have only {width} numbers", "dimensions")
            options = options._replace(truncate_dim=request.dimensions)
        return await self._results(Embedding(encoder, options), list(numbered_records(texts)))

    async def _results(self, work: Work, records: list[Record]) -> list[Any]:
        if len(records) > self._settings.max_request_texts:
            message = f"the request has {len(records):,} texts, but the limit is {self._settings.max_request_texts:,}"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        return await self._batcher.results(work, records)


def _cut_among(results: list[Any]) -> int:
    return sum(result.is_cut for result in results)
