"""The held-out loss of `mlmfast train` beside that of a plain transformers loop with the same settings.

    python -m benchmarks.convergence [--text FILE] [--from-scratch] [--steps N] [--lr RATE] [--seeds N]

The plain loop has stock's model, padding, collator and schedule, and its own order and masks. The two share the
tokenizer and the examples, and are judged on the same held-out masks. The default text is the demo's.
"""

import argparse
import json
import random
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers

import mlmfast
from benchmarks.workloads import with_offsets
from mlmfast.cli.demo_run import MODEL, paragraphs
from mlmfast.corpus import splitting
from mlmfast.corpus.chunks import Chunks
from mlmfast.corpus.store import open_store, text_fingerprint
from mlmfast.models.owned.packed import owned
from mlmfast.settings import Masking, Objective, TableOptions
from mlmfast.text.tokens import Framer
from mlmfast.training.masked_scores import make_sampler, masked_scores
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.ranks import Ranks

BATCH, LENGTH, VOCAB_SIZE = 16, 128, 4000
CASES = [(Objective.MLM, Masking.TOKEN), (Objective.MLM, Masking.WORD), (Objective.NSP, Masking.TOKEN)]


def plain_loop(model: Any, examples: Chunks, masking: Masking, steps: int, rate: float) -> None:
    collator = transformers.DataCollatorForLanguageModeling(examples.framer.tokenizer)
    collator.whole_word_mask = masking is Masking.WORD  # Its constructor would turn 80/10/10 off for whole words.
    groups = [[own for own in model.parameters() if (own.ndim > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    order = (
        examples.example(at, str(epoch))
        for epoch in count()
        for at in random.sample(range(len(examples)), len(examples))
    )
    for _ in range(steps):
        chosen = [next(order) for _ in range(BATCH)]
        rows = [with_offsets(own.input_ids.tolist(), own.word_ids.tolist()) for own in chosen]
        for row, own in zip(rows, chosen, strict=True):
            row["offset_mapping"] += [(0, 0)] * (max(len(own.input_ids) for own in chosen) - len(own.input_ids))
            if own.label is not None:
                row.update(token_type_ids=own.token_type_ids.tolist(), next_sentence_label=own.label)
        model(**collator(rows)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def compare(
    options: argparse.Namespace, text: Path, output: Path, objective: Objective, masking: Masking, seed: int
) -> tuple[float, float, float]:
    """The loss before, after mlmfast, and after the plain loop."""
    settings = {"objective": objective, "masking": masking, "steps": options.steps, "lr": options.lr, "device": "cpu"}
    settings["precision"] = "fp32"  # as the plain loop's
    if options.from_scratch:  # with the plain loop's recipe, and not the defaults
        settings |= {"from_scratch": True, "vocab_size": VOCAB_SIZE, "tokenizer_rules": "model"}
        settings |= {"optimizer": "adamw", "betas": (0.9, 0.999), "schedule": "linear", "warmup": 0.1}
    ours = mlmfast.train(MODEL, text, output, batch_size=BATCH, max_length=LENGTH, seed=seed, **settings)["loss"]
    before = json.loads((output / "metrics.jsonl").read_text().splitlines()[0])["eval_loss"]

    framer, pairs = Framer(transformers.AutoTokenizer.from_pretrained(output), LENGTH), objective is Objective.NSP
    store = open_store([text], TableOptions(), framer, text_fingerprint([text], TableOptions()))
    examples, held_out = splitting.split(store, framer, pairs)
    kind = transformers.AutoModelForPreTraining if pairs else transformers.AutoModelForMaskedLM
    transformers.set_seed(seed + 1)
    config = transformers.AutoConfig.from_pretrained(output)
    model = kind.from_config(config) if options.from_scratch else kind.from_pretrained(MODEL)
    plain_loop(model.train(), examples, masking, options.steps, options.lr)
    sampler = make_sampler(framer.tokenizer, store.counts, masking, 0.15, seed=0)
    loss = MaskedLoss(owned(mlmfast.optimize(model).eval()), LENGTH, sampler, objective)
    stock = masked_scores(loss, held_out, sampler, Ranks(torch.device("cpu")), torch.float32)["loss"]
    return before, ours, stock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--from-scratch", action="store_true", help=f"with a new vocabulary of {VOCAB_SIZE}")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each, whose mean is given")
    parser.add_argument("--objective", choices=["mlm", "mlm+nsp"], help="default: both")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Objective, masking | Before | mlmfast | Plain loop | Difference |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        text = options.text or Path(folder, "help.txt")
        if options.text is None:
            text.write_text("\n\n".join(paragraphs()))
        for objective, masking in (own for own in CASES if options.objective in (None, own[0])):
            outputs = [Path(folder, f"{objective}-{masking}-{seed}") for seed in range(options.seeds)]
            runs = torch.tensor([compare(options, text, own, objective, masking, at) for at, own in enumerate(outputs)])
            cells = [f"{own.mean():.3f} ± {own.std():.3f}" if len(own) > 1 else f"{own[0]:.3f}" for own in runs.T]
            difference = runs[:, 1].mean() / runs[:, 2].mean() - 1
            print(f"| `{objective}`, `{masking}` | {' | '.join(cells)} | {difference:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
