"""A new tokenizer for a corpus, and a config that fits it."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from mlmfast.corpus.passages import Passage, read_passages
from mlmfast.errors import UsageError
from mlmfast.models.loading.checkpoints import embedding_layout
from mlmfast.readers.inputs import Input
from mlmfast.settings import TableOptions, TokenizerRules
from mlmfast.text.backends import backend_of, between_ends, has_backend
from mlmfast.text.pieces import pieces_of
from mlmfast.text.residues import reads_residues

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_RESIDUE_SPECIAL_TOKENS = {"cls": "<cls>", "pad": "<pad>", "eos": "<eos>", "unk": "<unk>", "mask": "<mask>"}
_RESIDUES_ALONE = re.compile(r"[A-Za-z]+\*?")
# An email address, or a word with five digits that are at most a mark apart
_PERSONAL = re.compile(r"(?<!\S)(?=\S{0,64}(?:\w@\w|\d(?:[-./]?\d){4}))\S+")
_log = logging.getLogger("mlmfast")


def new_tokenizer(
    like: Any | None, inputs: Sequence[Input], options: TableOptions, size: int, config: Any, rules: TokenizerRules
) -> Any:
    """For a model of this config, whose own tokenizer is `like`. Ready-made ids keep their numbers, and special ones
    follow them.
    """
    of_proteins = like is not None and reads_residues(like, backend_of(like))
    passages = (passage for given in inputs for passage in read_passages(given, options, of_proteins))
    first = next(passages, None)
    if first is None:
        raise UsageError(f"{inputs[0]}: the corpus holds no text")
    layout, passages_of_one_kind = embedding_layout(config), _of_one_kind(first, passages)
    if isinstance(first.content, list):
        tokenizer = _for_given_ids(passages_of_one_kind, size)
    else:
        untrained = _untrained(like, rules, first.is_protein, layout.fixed_padding_id or 0)
        tokenizer = _trained(untrained, passages_of_one_kind, size)
    if layout.fixed_padding_id not in (None, tokenizer.pad_token_id):
        raise UsageError(
            f"the model always takes id {layout.fixed_padding_id} for padding, but the new tokenizer pads with "
            f"{tokenizer.pad_token_id}; leave out --vocab-size, or choose another family"
        )
    if layout.type_count < 2:  # The second text of a pair would get a type that the model has no row for.
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    return tokenizer


def _of_one_kind(first: Passage, others: Iterable[Passage]) -> Iterator[Passage]:
    """The first decides the kind of tokenizer. One for ids or for residues would turn text into unknown tokens."""
    for passage in chain([first], others):
        content = passage.content
        is_text = isinstance(content, str) and not (passage.is_protein or _RESIDUES_ALONE.fullmatch(content))
        if isinstance(content, list) != isinstance(first.content, list) or (first.is_protein and is_text):
            raise UsageError(
                f"{passage.place}: it holds {_kind_of(passage)}, but {first.place} holds {_kind_of(first)}, and one "
                "new tokenizer cannot be for both"
            )
        yield passage


def _kind_of(passage: Passage) -> str:
    return "token ids" if isinstance(passage.content, list) else "a protein" if passage.is_protein else "text"


def _for_given_ids(passages: Iterable[Passage], size: int) -> Any:
    for passage in passages:
        if isinstance(passage.content, list) and max(passage.content, default=0) >= size:
            raise UsageError(f"{passage.place}: token id {max(passage.content)} needs a --vocab-size above {size}")
    return transformers.BertTokenizer(_numbered([*map(str, range(size)), *_SPECIAL_TOKENS]))


def _numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _untrained(like: Any | None, rules: TokenizerRules, of_proteins: bool, padding_id: int) -> Any:
    """Residues form no words and have no accents, so they keep a protein model's rules, or else get plain BPE."""
    is_esms = isinstance(like, transformers.EsmTokenizer | transformers.EsmcTokenizer)  # Their vocabularies are fixed.
    can_be_trained = like is not None and has_backend(like) and not is_esms
    if can_be_trained and (rules is TokenizerRules.MODEL or reads_residues(like, backend_of(like))):
        return like
    if of_proteins or is_esms:
        return _residue_pairs()
    if rules is TokenizerRules.MODEL:
        raise UsageError("--tokenizer-rules model needs a --model whose tokenizer is built on the tokenizers library")
    return _byte_pairs(padding_id)


def _byte_pairs(padding_id: int) -> Any:
    """Untrained BPE over bytes, with nothing normalised: a text is decoded to itself."""
    padding, *tokens = _SPECIAL_TOKENS
    tokens.insert(padding_id, padding)
    ids = _numbered(tokens)
    backend = Tokenizer(models.BPE(ids, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    ends = [(token, ids[token]) for token in ("[CLS]", "[SEP]")]
    template = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", ends)
    backend.post_processor = processors.Sequence([processors.ByteLevel(add_prefix_space=False), template])
    # A word's token holds the space before it, so a mask that stands for a word must take that space too.
    backend.add_special_tokens([AddedToken(own, lstrip=own == "[MASK]", special=True) for own in tokens])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **{f"{token.strip('[]').lower()}_token": token for token in tokens},
    )


def _residue_pairs() -> Any:
    """Untrained BPE with ESM's special tokens."""
    ids = _numbered(_RESIDUE_SPECIAL_TOKENS.values())
    backend = Tokenizer(models.BPE(ids, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = between_ends(("<cls>", ids["<cls>"]), ("<eos>", ids["<eos>"]))
    roles = {f"{role}_token": token for role, token in _RESIDUE_SPECIAL_TOKENS.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def _trained(rules: Any, passages: Iterable[Passage], size: int) -> Any:
    failures: list[UsageError] = []

    def texts() -> Iterator[str]:
        try:
            for passage in passages:
                if isinstance(passage.content, str):
                    pieces = pieces_of(passage.as_stored(rules.backend_tokenizer))
                    yield from (_PERSONAL.sub(_in_fragments, piece) for _, piece in pieces)
        except UsageError as error:  # The trainer would wrap it in an error of its own.
            failures.append(error)

    tokenizer = rules.train_new_from_iterator(texts(), size, show_progress=False)
    if failures:
        raise failures[0]
    if len(tokenizer) > size:
        _log.warning(
            "The tokenizer has %d tokens and not %d, since it needs one for each letter or byte.", len(tokenizer), size
        )
    return tokenizer


def _in_fragments(found: re.Match[str]) -> str:
    """A vocabulary is saved with the model. From these it learns to spell the word, and cannot learn the word."""
    return " ".join(first + second for first, second in pairwise(found.group()))


def fit_config(config: Any, tokenizer: Any) -> None:
    """Where positions start after the padding id, their table follows it, so that the length limit stays."""
    if embedding_layout(config).positions_follow_padding and config.pad_token_id is not None:
        config.max_position_embeddings += tokenizer.pad_token_id - config.pad_token_id
    config.vocab_size = len(tokenizer)
    for name in ("pad", "bos", "eos", "cls", "sep", "mask"):
        if hasattr(config, f"{name}_token_id"):
            setattr(config, f"{name}_token_id", getattr(tokenizer, f"{name}_token_id"))


def complete_config(config: Any, tokenizer: Any) -> None:
    """A config may leave these open, as ESM's does by default, although its model needs them."""
    known = {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "mask_token_id": tokenizer.mask_token_id,
    }
    config.update({name: value for name, value in known.items() if getattr(config, name, value) is None})
