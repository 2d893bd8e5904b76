"""`mlmfast train` beside the bare step that it is built on."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import pytest
import torch

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.rehearsal import sized
from benchmarks.steps import Steps
from benchmarks.workloads import numbered_tokenizer

_LOG_LINES = 4


def test_train(benchmark: Any, setup: Setup, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Its time is what its own log gives after the first line: loading, the first steps and saving are left out."""
    monkeypatch.setenv("MLMFAST_CACHE", str(tmp_path / "stores"))
    steps, on_card = Steps(setup, full=True), setup.device.type == "cuda"
    config, interval = steps.weights.config, sized(10, 1) if on_card or setup.model == "tiny" else 3
    config.save_pretrained(tmp_path / "model")
    numbered_tokenizer(config.vocab_size).save_pretrained(tmp_path / "model")
    rows = torch.randint(5, config.vocab_size, (_LOG_LINES * interval * setup.batch, setup.length - 2)).tolist()
    (tmp_path / "ids.jsonl").write_text("".join(f"{json.dumps({'input_ids': own})}\n" for own in rows))
    (tmp_path / "held.jsonl").write_text(json.dumps({"input_ids": rows[0][::-1]}))

    def seconds_per_step() -> float:
        with tempfile.TemporaryDirectory(dir=tmp_path) as output:
            mlmfast.train(
                *(tmp_path / "model", tmp_path / "ids.jsonl", output),
                eval_data=tmp_path / "held.jsonl",
                from_scratch=True,
                lr=1e-5,
                optimizer="adamw",
                batch_tokens=steps.tokens,
                max_length=setup.length,
                log_every=interval,
                device=str(setup.device),
                precision=setup.precision,
            )
            records = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
        _, *rates = (record["tokens_per_second"] for record in records if "loss" in record)
        return steps.tokens / statistics.median(rates)

    contenders = {
        "mlmfast train": lambda: Contender(seconds_per_step, times_itself=True),
        "mlmfast, bare step": lambda: steps.packed(graph=on_card),
    }
    compare(benchmark, setup, f"Train: {steps.title}", contenders, tokens=steps.tokens)
