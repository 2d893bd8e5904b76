"""A made-up language, tiny checkpoints that read it, and the commands run in this process."""

import json
import random
import sys
import textwrap
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers
from safetensors.torch import load_file

from mlmfast.cli import main
from tests.helpers.support import tiny_stock

STEMS = [first + second for first in "bdfgklmn" for second in "aeiou"]
WORDS = [*STEMS, *(stem + ending for stem in STEMS[:10] for ending in ("ts", "tsry"))]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "##ts", "##ry", *STEMS]
RESIDUES = "LAGVSERTIDPKQNFYMHWC"
ESM_VOCABULARY = ["<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, *"XBUZO.-", "<null_1>", "<mask>"]


def tokenizer():
    return transformers.BertTokenizer({token: index for index, token in enumerate(VOCABULARY)})


def checkpoint(folder, kind=transformers.BertForMaskedLM, **changes):
    tiny_stock(kind, vocab_size=len(VOCABULARY), **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def esm_tokenizer(folder, vocabulary=ESM_VOCABULARY):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    return transformers.EsmTokenizer(str(folder / "vocab.txt"))


def esm_checkpoint(folder, kind=transformers.EsmForMaskedLM, **changes):
    esm_tokenizer(folder).save_pretrained(folder)
    tiny_stock(kind, vocab_size=33, pad_token_id=1, mask_token_id=32, **changes).save_pretrained(folder)
    return str(folder)


def esmc_checkpoint(folder):
    transformers.EsmcTokenizer().save_pretrained(folder)
    tiny_stock(transformers.EsmcForMaskedLM, vocab_size=64, pad_token_id=1, mask_token_id=32).save_pretrained(folder)
    return str(folder)


def proteins(count=24):
    """By id. A residue is followed by the next in RESIDUES."""
    rng = random.Random(0)
    return {f"p{index}": (RESIDUES * 3)[rng.randrange(20) :][: rng.randint(5, 28)] for index in range(count)}


def fasta(path, records):
    path.write_text("".join(f">{name} a description\n{textwrap.fill(own, 12)}\n" for name, own in records.items()))
    return str(path)


def documents(count=40, seed=0):
    """Each is a list of sentences. A word is mostly followed by the next in WORDS, so there is something to learn."""
    rng = random.Random(seed)

    def sentence():
        first = rng.randrange(len(WORDS))
        return " ".join(WORDS[(first + index) % len(WORDS)] for index in range(rng.randint(2, 9))) + " ."

    return [[sentence() for _ in range(rng.randint(2, 12))] for _ in range(count)]


def corpus(path, count=40, seed=0):
    path.write_text("\n\n".join("\n".join(own) for own in documents(count, seed)) + "\n")
    return str(path)


def other_corpus(folder, count=8):
    """To evaluate on, beside `corpus`."""
    return corpus(Path(folder, "other.txt"), count, seed=99)


def unseen(rows):
    """The same labels, on texts that end differently."""
    return [
        row | ({"text": f"{row['text']} ,"} if "text" in row else {"tokens": [*row["tokens"][:-1], "nu"]})
        for row in rows
    ]


def metrics(folder, name="loss"):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(own["step"], own[name]) for own in records if name in own]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def arguments(command, *texts, **options):
    """An option whose value is a list is given once for each item, and one whose value is None is left out."""
    pairs = [(name, item) for name, own in options.items() for item in (own if isinstance(own, list) else [own])]
    flags = [
        f"--{name.replace('_', '-')}" + ("" if own is True else f"={own}") for name, own in pairs if own is not None
    ]
    return [command, *flags, *texts]


def outcome(capsys, words):
    """A command's exit status, and what it prints on stdout and on stderr."""
    capsys.readouterr()
    with patch.object(sys, "argv", ["mlmfast", *words]), pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code or 0, *capsys.readouterr()


def command(capsys, *words, code=0, **options):
    """What the command prints on stdout; or, where it should fail, its last line on stderr."""
    status, out, err = outcome(capsys, arguments(*words, **options))
    assert status == code, err
    return err.splitlines()[-1] if code else out
