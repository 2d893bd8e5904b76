"""Proteins, as the tokenizers that read them need them spelled."""

import re
from typing import Any

from tokenizers import Tokenizer, models

_OTHER_TOKEN = r"[.*|-]|<.*>|\[.*\]"
_A_RESIDUE, _RESIDUES = re.compile(rf"(##)?[A-Z]|{_OTHER_TOKEN}"), re.compile(rf"[A-Z]+|{_OTHER_TOKEN}")
_SEQUENCE = re.compile(r"[A-Za-z.\s-]++\*?\s*")


def reads_residues(tokenizer: Any, backend: Tokenizer | None) -> bool:
    """Whether its vocabulary has only capital letters: single ones, or under BPE runs of them."""
    pattern = _RESIDUES if backend is not None and isinstance(backend.model, models.BPE) else _A_RESIDUE
    middle = tokenizer.convert_ids_to_tokens(len(tokenizer) // 2)  # It spares most tokenizers the listing.
    if not pattern.fullmatch(middle or ""):
        return False
    tokens = tokenizer.get_vocab()
    return all(map(pattern.fullmatch, tokens)) and any(token.isalpha() for token in tokens)


def spelled(text: str, backend: Tokenizer | None) -> str:
    """A sequence as FASTA's are read: in upper case, without spaces or a final stop. Other text stays as it is.

    WordPiece takes a whole protein for one unknown word, so its protein models read residues with spaces between.
    """
    if not _SEQUENCE.fullmatch(text):
        return text
    residues = "".join(text.split()).removesuffix("*").upper()
    return " ".join(residues) if backend is not None and isinstance(backend.model, models.WordPiece) else residues
