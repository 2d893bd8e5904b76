"""What int8 does to a model's vectors: `python -m benchmarks.int8_error stsb-en-dev.csv MODEL...`.

Most models' vectors share a large mean, beside which any error looks small. So this counts the texts whose nearest
neighbour changes, and takes cosines with that mean removed.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch

import mlmfast

_TEXTS, _SETS = 200, 5


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _nearest(vectors: np.ndarray) -> np.ndarray:
    cosines = _unit(vectors) @ _unit(vectors).T
    np.fill_diagonal(cosines, -np.inf)
    return cosines.argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with texts in its first column")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtype", choices=["int8", "bfloat16"], default="int8")
    options = parser.parse_args()
    with options.table.open(encoding="utf-8", newline="") as file:
        texts = list(dict.fromkeys(row[0] for row in csv.reader(file)))
    chosen = np.random.default_rng(0).permutation(texts)[: _TEXTS * _SETS].tolist()

    for name in options.models:
        exact, rounded = (
            mlmfast.Encoder.from_pretrained(name, device="cpu", dtype=dtype).embed(chosen).astype(np.float64)
            for dtype in (torch.float32, getattr(torch, options.dtype))
        )
        sets = zip(np.array_split(exact, _SETS), np.array_split(rounded, _SETS), strict=True)
        changed = np.mean(np.concatenate([_nearest(first) != _nearest(second) for first, second in sets]))
        cosines = (_unit(exact - exact.mean(0)) * _unit(rounded - exact.mean(0))).sum(1)
        print(f"{name}: {changed:.1%} of nearest neighbours change; least cosine without the mean {cosines.min():.4f}")


if __name__ == "__main__":
    main()
