"""A new tokenizer for a corpus, of the kind that the model's family uses."""

from itertools import chain
from pathlib import Path
from typing import Any

import transformers

from mlmfast.data.corpus import read_passages
from mlmfast.errors import UsageError
from mlmfast.settings import TableOptions

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def new_tokenizer(like: Any | None, files: list[Path], options: TableOptions, size: int) -> Any:
    """With the rules of `like`, or else cased WordPiece. Ready-made ids keep their numbers; special ones follow."""
    passages = (passage for path in files for passage in read_passages(path, options))
    first = next(passages, None)
    if first is None:
        raise UsageError(f"{files[0]}: the corpus holds no text")
    if isinstance(first.content, list):
        for ids, _, (path, line) in chain([first], passages):
            if isinstance(ids, list) and max(ids, default=0) >= size:
                raise UsageError(f"{path}:{line}: token id {max(ids)} needs a --vocab-size above {size}")
        tokens = [*map(str, range(size)), *_SPECIAL_TOKENS]
        return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    like, failure = like or transformers.BertTokenizer(do_lower_case=False), []

    def texts() -> Any:
        try:
            yield from (own.content for own in chain([first], passages) if isinstance(own.content, str))
        except UsageError as error:  # The trainer would wrap it in an error of its own.
            failure.append(error)

    tokenizer = like.train_new_from_iterator(texts(), size, show_progress=False)
    if failure:
        raise failure[0]
    return tokenizer


def fit_config(config: Any, tokenizer: Any) -> None:
    """RoBERTa's positions start after the padding id, so their table follows it."""
    if "roberta" in config.model_type:
        config.max_position_embeddings += tokenizer.pad_token_id - config.pad_token_id
    config.vocab_size = len(tokenizer)
    for name in ("pad", "bos", "eos", "cls", "sep"):
        if hasattr(config, f"{name}_token_id"):
            setattr(config, f"{name}_token_id", getattr(tokenizer, f"{name}_token_id"))
