"""The bodies of requests. A field that is not listed is passed over, as both APIs' clients send some of their own."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mlmfast.serving.refusals import invalid

Body = TypeVar("Body", bound=BaseModel)


class ForAModel(BaseModel):
    model_config = ConfigDict(strict=True)
    model: str | None = None


class Embeddings(ForAModel):
    """OpenAI's, and a prompt's name."""

    input: Any
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] | None = None
    prompt_name: str | None = None


class OfTei(ForAModel):
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class Embed(OfTei):
    inputs: Any
    normalize: bool | None = None
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None


class Rerank(OfTei):
    query: str
    texts: list[str] = Field(fail_fast=True)
    raw_scores: bool = False
    return_text: bool = False


class Parameters(BaseModel):
    """Those that `InferenceClient.text_classification` sends."""

    top_k: int | None = Field(default=None, ge=1)
    function_to_apply: Literal["none"] | None = None


class Predict(OfTei):
    inputs: Any
    raw_scores: bool = False
    parameters: Parameters | None = None


def parsed(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = ".".join(map(str, first["loc"])) or None
        raise invalid(f"{field or 'the body'}: {first['msg']}", field) from None


def texts_in(value: Any, field: str) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not texts:
        raise invalid(f"{field} must be a text, or a list of one text or more", field)
    for index, text in enumerate(texts):
        if type(text) is int or (isinstance(text, list) and text and type(text[0]) is int):
            raise invalid(
                f"{field} holds token ids, which may be another tokenizer's and so are never embedded; send text. In "
                "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False",
                field,
            )
        if not isinstance(text, str) or not text:
            raise invalid(f"{field}[{index}] must be a text that is not empty", field)
    return texts


def sequences_in(value: Any) -> tuple[list[list[str]], bool]:
    """Of `/predict`, where two texts in a list are a pair, and only a list of lists is a batch. Says whether it is."""
    is_batch = isinstance(value, list) and bool(value) and isinstance(value[0], list)
    sequences = value if is_batch else [[value] if isinstance(value, str) else value]
    for sequence in sequences:
        if not (
            isinstance(sequence, list) and len(sequence) in (1, 2) and all(type(own) is str and own for own in sequence)
        ):
            raise invalid("inputs must be a text, a pair [text, text], or a batch such as [[text], [text]]", "inputs")
    return sequences, is_batch
