"""The held-out loss of short runs from scratch, by kind of norm, width, optimiser and rate: the recipes' source.

    python -m benchmarks.rates FOLDER_OF_TEXT [--widths 128 256] [--steps N] [--jobs N]

Each cell tries half, once and twice the default rate with one seed, and the best of them with two more.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.settings import Optimizer
from mlmfast.training import recipes

LAYERS, VOCAB_SIZE = 4, 2048
SETTING = {"from_scratch": True, "batch_tokens": 2048, "max_length": 128, "device": "cpu", "precision": "fp32"}
FACTORS, MORE_SEEDS = (0.5, 1, 2), (1, 2)


def save_start(folder: Path, tokenizer_from: Path, family: str, width: int) -> None:
    """A config and a tokenizer, for `--from-scratch`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_from)
    sizes = {"hidden_size": width, "num_hidden_layers": LAYERS, "num_attention_heads": width // 64}
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    if family == "BERT":
        config = transformers.BertConfig(**sizes, intermediate_size=2 * width)
    else:
        changes = {"intermediate_size": 3 * width // 2, "initializer_range": 0.02 * (768 / width) ** 0.5}
        config = transformers.AutoConfig.from_pretrained(tokenizer_from, **sizes, **changes)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def trained(start: Path, text: Path, **options: object) -> float:
    """The held-out loss."""
    with tempfile.TemporaryDirectory() as output:
        try:
            return mlmfast.train(start, text, output, **SETTING, eval_every=10**6, **options)["loss"]
        except UsageError:  # It has diverged.
            return float("inf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--families", nargs="+", choices=["ModernBERT", "BERT"], default=["ModernBERT", "BERT"])
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 256])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the threads")
    options = parser.parse_args()
    threads = max(1, torch.get_num_threads() // options.jobs)
    runs = ProcessPoolExecutor(options.jobs, get_context("spawn"), torch.set_num_threads, (threads,))

    def row(family: str, width: int, optimizer: Optimizer) -> str:
        start = Path(folder, f"{family}-{width}-{optimizer}")
        save_start(start, first, family, width)
        usual = recipes.from_scratch(width, family == "ModernBERT", SETTING["batch_tokens"], optimizer).lr

        def results(*rates_and_seeds: tuple[float, int]) -> list[float]:
            given = {"steps": options.steps, "optimizer": optimizer}
            pending = [
                runs.submit(trained, start, options.text, lr=lr, seed=seed, **given) for lr, seed in rates_and_seeds
            ]
            return [own.result() for own in pending]

        tried = results(*((usual * factor, 0) for factor in FACTORS))
        best = usual * FACTORS[tried.index(min(tried))]
        losses = [min(tried), *results(*((best, seed) for seed in MORE_SEEDS))]
        cells = [family, width, optimizer, f"{usual:.2g}", *(f"{loss:.2f}" for loss in tried)]
        cells.append(f"{statistics.mean(losses):.2f} ± {statistics.stdev(losses):.2f}")
        return f"| {' | '.join(map(str, cells))} |"

    with runs, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as rows:
        first = Path(folder, "first")
        mlmfast.train(None, options.text, first, **SETTING, size="tiny", vocab_size=VOCAB_SIZE, steps=1, lr=1e-4)
        print("| Model | Width | Optimiser | Rate | At half | At it | At twice | The best, 3 seeds |")
        print("|---|--:|---|--:|--:|--:|--:|--:|")
        for line in rows.map(lambda cell: row(*cell), product(options.families, options.widths, Optimizer)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
