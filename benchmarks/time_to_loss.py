"""How soon `train --from-scratch --size …` reaches a held-out loss, beside transformers' Trainer on the same model.

    python -m benchmarks.time_to_loss FOLDER_OF_TEXT [--sizes tiny:1000 small:300] [--jobs N] [--plot FILE]

Trainer takes the given number of steps at each of three rates. Its best rate runs with two more seeds, and the mean of
the three last losses is the target, so its schedule ends just where it is judged. mlmfast has its defaults, and takes
the fewest steps, in twentieths of Trainer's, with which every seed ends at or below the target.

The two share the config, the tokenizer, the sequences, the mean size of a batch and the held-out masks. Trainer has
its own first weights, fused AdamW, batches of like lengths, and logits at the masks alone. Times are of the steps:
neither side's loading, tokenising, evaluating or saving counts.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from copy import deepcopy
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from matplotlib.figure import Figure

import mlmfast
from mlmfast.corpus import splitting
from mlmfast.corpus.store import open_store
from mlmfast.devices import dtype_of
from mlmfast.models.owned.packed import owned
from mlmfast.settings import Masking, Precision, TableOptions
from mlmfast.text.tokens import Framer
from mlmfast.training.masked_scores import make_sampler, masked_scores
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.ranks import Ranks
from mlmfast.training.run import Source

BATCH_TOKENS, LENGTH, EVALUATIONS, SEEDS = 2048, 128, 5, (0, 1, 2)
TRAINERS_RATES = (0.5, 1, 2)  # times 0.256 / width


class Setting(NamedTuple):
    text: Path
    size: str
    start: Path  # has the config and the tokenizer
    device: str
    precision: str


class Curve(NamedTuple):
    steps: int
    seconds: list[float]
    losses: list[float]


def by_mlmfast(setting: Setting, steps: int, seed: int, output: Path | None = None) -> Curve:
    options = {"batch_tokens": BATCH_TOKENS, "max_length": LENGTH, "device": setting.device}
    options |= {"precision": setting.precision, "eval_every": -(-steps // EVALUATIONS), "log_every": 1}
    with tempfile.TemporaryDirectory() as folder:
        output = output or Path(folder)
        mlmfast.train(
            None, setting.text, output, from_scratch=True, size=setting.size, steps=steps, seed=seed, **options
        )
        records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    curve, elapsed = Curve(steps, [], []), 0.0
    for record in records:
        if "loss" in record:  # A step has at most that many tokens, so this is never too little.
            elapsed += BATCH_TOKENS / record["tokens_per_second"]
        else:
            curve.seconds.append(elapsed)
            curve.losses.append(record["eval_loss"])
    return curve


class OffTheClock(transformers.TrainerCallback):
    """Scores the model now and then, and counts the time in between."""

    def __init__(self, steps: int, score: Callable[[], float]) -> None:
        self.curve, self._score = Curve(steps, [], []), score
        self._elapsed, self._since = 0.0, 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._note()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % -(-self.curve.steps // EVALUATIONS) == 0 or state.global_step == self.curve.steps:
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            self._elapsed += time.perf_counter() - self._since
            self._note()

    def _note(self) -> None:
        self.curve.seconds.append(self._elapsed)
        self.curve.losses.append(self._score())
        self._since = time.perf_counter()


def by_trainer(setting: Setting, steps: int, seed: int, rate: float) -> Curve:
    transformers.logging.set_verbosity_error()
    framer = Framer(transformers.AutoTokenizer.from_pretrained(setting.start), LENGTH)
    source = Source.of([setting.text], TableOptions())
    store = open_store(source.inputs, TableOptions(), framer, source.fingerprint)
    examples, held_out = splitting.split(store, framer, pairs=False)
    rows = [{"input_ids": examples.example(index, "").input_ids.tolist()} for index in range(len(examples))]
    transformers.set_seed(seed)
    config = transformers.AutoConfig.from_pretrained(setting.start, sparse_prediction=True)
    model = transformers.AutoModelForMaskedLM.from_config(config)

    def score() -> float:
        sampler = make_sampler(framer.tokenizer, store.counts, Masking.TOKEN, 0.15, seed=0)
        loss = MaskedLoss(owned(mlmfast.optimize(deepcopy(model)).eval()), LENGTH, sampler)
        dtype = dtype_of(Precision(setting.precision), model.device)
        return masked_scores(loss, held_out, sampler, Ranks(model.device), dtype)["loss"]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=round(BATCH_TOKENS / statistics.mean(len(own["input_ids"]) for own in rows)),
            learning_rate=rate,
            warmup_steps=steps // 10,
            adam_beta2=0.98,
            weight_decay=0.01,
            optim="adamw_torch_fused",
            train_sampling_strategy="group_by_length",
            seed=seed,
            use_cpu=setting.device == "cpu",
            bf16=setting.precision == "bf16",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        clock, collator = OffTheClock(steps, score), transformers.DataCollatorForLanguageModeling(framer.tokenizer)
        trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.curve


def compare(runs: Executor, setting: Setting, steps: int) -> dict[str, Any]:
    def curves(train: Callable[..., Curve], *cases: tuple[Any, ...]) -> list[Curve]:
        return [pending.result() for pending in [runs.submit(train, setting, *case) for case in cases]]

    curves(by_mlmfast, (1, 0, setting.start))
    width = transformers.AutoConfig.from_pretrained(setting.start).hidden_size
    rates = [factor * 0.256 / width for factor in TRAINERS_RATES]
    tried = dict(zip(rates, curves(by_trainer, *((steps, SEEDS[0], rate) for rate in rates)), strict=True))
    best = min(rates, key=lambda rate: tried[rate].losses[-1])
    trainers = [tried[best], *curves(by_trainer, *((steps, seed, best) for seed in SEEDS[1:]))]
    target = statistics.mean(curve.losses[-1] for curve in trainers)
    for twentieths in range(2, 41):
        ours = curves(by_mlmfast, (max(1, steps * twentieths // 20), SEEDS[0]))
        if ours[0].losses[-1] <= target:
            ours += curves(by_mlmfast, *((ours[0].steps, seed) for seed in SEEDS[1:]))
            if all(curve.losses[-1] <= target for curve in ours):
                break
    by_rate = {f"{rate:g}": curve.losses[-1] for rate, curve in tried.items()}
    return {"size": setting.size, "target": target, "by_rate": by_rate, "Trainer": trainers, "mlmfast": ours}


def table_row(result: dict[str, Any]) -> str:
    cells, means = [result["size"], f"{result['target']:.2f}"], []
    cells.append(", ".join(f"{loss:.2f} at {rate}" for rate, loss in result["by_rate"].items()))
    for curves in (result["Trainer"], result["mlmfast"]):
        seconds = [curve.seconds[-1] for curve in curves]
        means.append(statistics.mean(seconds))
        cells.append(f"{curves[0].steps:,} steps, {means[-1]:.0f} s ({min(seconds):.0f} to {max(seconds):.0f})")
    is_reached = all(curve.losses[-1] <= result["target"] for curve in result["mlmfast"])
    return f"| {' | '.join(cells)} | {f'{means[0] / means[1]:.1f}×' if is_reached else 'never'} |"


def plot(results: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(4.5 * len(results), 3.4), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        for name, colour in (("Trainer", "tab:gray"), ("mlmfast", "tab:blue")):
            for number, curve in enumerate(result[name]):
                axes.plot(curve.seconds, curve.losses, color=colour, linewidth=1, label=None if number else name)
        axes.axhline(result["target"], color="black", linewidth=0.6, linestyle=":")
        axes.set(title=f"--size {result['size']}", xlabel="seconds of training", ylabel="held-out loss")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--sizes", nargs="+", default=["tiny:1000", "small:300"], help="each with Trainer's steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the threads")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="where to keep every curve")
    options = parser.parse_args()
    threads = max(1, torch.get_num_threads() // options.jobs)
    runs = ProcessPoolExecutor(options.jobs, get_context("spawn"), torch.set_num_threads, (threads,))

    def result_for(size_and_steps: str) -> dict[str, Any]:
        size, steps = size_and_steps.split(":")
        return compare(
            runs, Setting(options.text, size, Path(folder, size), options.device, options.precision), int(steps)
        )

    with runs, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as sizes:
        results = list(sizes.map(result_for, options.sizes))
    if options.json is not None:
        options.json.write_text(json.dumps(results))
    print("| Size | Target | Trainer's last loss, by rate | Trainer | mlmfast | Sooner |\n|---|--:|---|--:|--:|--:|")
    print(*map(table_row, results), sep="\n")
    if options.plot is not None:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
