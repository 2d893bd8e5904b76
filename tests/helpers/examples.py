"""Made-up labelled examples that a tiny model can learn."""

import csv
import json
import random

from tests.helpers.corpora import STEMS

FAST = {"lr": 3e-3, "epochs": 5, "batch_size": 16, "precision": "fp32"}


def phrases(count=160):
    rng = random.Random(0)
    return [rng.choices(STEMS[:12], k=rng.randint(1, 5)) for _ in range(count)]


ROWS = [{"text": " ".join(words), "label": "yes" if words[0][0] == "b" else "no"} for words in phrases(48)]


def rows_file(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def tagged_file(path, sentences):
    """Words in b are people, and a word that gives no token comes second."""
    lines = (
        "".join(f"{word}\t{'B-PER' if word[0] == 'b' else 'O'}\n" for word in [own[0], "\u200b", *own[1:], "bitsry"])
        for own in sentences
    )
    path.write_text("\n".join(lines))
    return path


def lines_file(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
