"""A transformers tokenizer as one of the tokenizers library, which works in parallel and gives words and offsets."""

from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors

_WHITESPACE = r"[\s\x1c-\x1f]+"  # as `str.split` has it


def has_backend(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "backend_tokenizer")


def backend_of(tokenizer: Any) -> Tokenizer | None:
    """A new one, which neither pads nor cuts, and whose settings may be changed. None if only Python has its rules."""
    if type(tokenizer) is transformers.EsmTokenizer:
        return _of_residues(tokenizer)
    if not has_backend(tokenizer):
        return None
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    if isinstance(tokenizer, transformers.EsmcTokenizer):
        # Its own takes a whole protein for one word, and a space for an unknown residue. These are ESM-2's words.
        spaces, residues = (
            pre_tokenizers.Split(Regex(_WHITESPACE), "removed"),
            pre_tokenizers.Split(Regex("."), "isolated"),
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence([spaces, residues])
    return backend


def between_ends(first: tuple[str, int], last: tuple[str, int]) -> processors.TemplateProcessing:
    """ESM's template, from two special tokens and their ids."""
    single = [first[0], "$A", last[0]]
    return processors.TemplateProcessing(single, [*single, "$B:0", last[0]], special_tokens=[first, last])


def _of_residues(tokenizer: Any) -> Tokenizer:
    """ESM's tokenizer is pure Python. It finds each token of its vocabulary wherever that stands, and whatever lies
    between two of them is split at whitespace into unknown tokens: `JJ` is one, not two.
    """
    vocabulary = tokenizer.get_vocab()
    backend = Tokenizer(models.WordLevel(vocabulary, tokenizer.unk_token))
    backend.add_tokens([AddedToken(token, normalized=False) for token in vocabulary])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WHITESPACE), "removed")
    backend.post_processor = between_ends(
        (tokenizer.cls_token, tokenizer.cls_token_id), (tokenizer.eos_token, tokenizer.eos_token_id)
    )
    return backend
