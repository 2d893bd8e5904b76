"""`train` and `evaluate`: results, resuming, ranks and faults."""

import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.models.engine import embeddings
from mlmfast.training import folder as folders
from mlmfast.training.step import TrainingStep
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics, weights
from tests.helpers.runs import KILLER, assert_same_run, at_step
from tests.helpers.support import DEVICE, fast_path_only, output_of

TRIALS = 2  # of the weights, before the first step and after the last


@pytest.mark.parametrize(("objective", "masking"), [("mlm", "word"), ("mlm+nsp", "token"), ("mlm+sbo", "span")])
def test_each_objective_learns_and_ends_as_a_plain_checkpoint(options, held_out, objective, masking):
    options |= {"steps": 60, "lr": 5e-3, "batch_tokens": 400, "objective": objective, "masking": masking}
    with fast_path_only():
        scores = mlmfast.train(**options, eval_data=held_out, from_scratch=True)
    out = options["output"]
    for name in {"eval_loss", "eval_sbo_loss" if objective == "mlm+sbo" else "eval_loss"}:
        (_, before), (_, after) = metrics(out, name)
        assert after < before - 0.2
    assert scores["loss"] == metrics(out, "eval_loss")[-1][1]
    _, report = transformers.AutoModelForMaskedLM.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and len(transformers.AutoTokenizer.from_pretrained(out)) == 49
    extras = {path.name for path in out.iterdir() if not path.name.startswith(("config", "model", "tokenizer"))}
    assert extras == {
        "metrics.jsonl",
        "loss.png",
        "run.json",
        "stable_state.safetensors",
        *["span_boundary_head.safetensors"] * ("sbo" in objective),
    }


def test_the_weights_are_those_of_a_plain_stock_loop(options, monkeypatch):
    """On the same batches and masks, with torch's AdamW, clipping and a schedule written out by hand."""
    seen, take = [], TrainingStep.__call__
    monkeypatch.setattr(TrainingStep, "__call__", lambda self, parts: (seen.append(parts[0]), take(self, parts))[1])
    mlmfast.train(**options | {"log_every": 1}, dropout=0, warmup=2, weight_decay=0.5, clip=0.5, seed=3, graph=False)
    stock = transformers.AutoModelForMaskedLM.from_pretrained(options["model"]).to(DEVICE).eval()
    free = [own for name, own in stock.named_parameters() if "bias" in name or "LayerNorm" in name]
    rest = [own for own in stock.parameters() if all(own is not other for other in free)]
    optimizer = torch.optim.AdamW([{"params": rest, "weight_decay": 0.5}, {"params": free, "weight_decay": 0}], 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / 2, (8 - at) / 6, 1))
    sampler, losses, norms = mlmfast.MaskSampler.from_tokenizer(corpora.tokenizer(), seed=3), [], []
    for step, part in enumerate(seen):
        ids = torch.nn.utils.rnn.pad_sequence(part["input_ids"][0].split(part["cu_seqlens"].diff().tolist()), True)
        masked = sampler(ids, step=step, example_ids=part["example_ids"])
        losses.append(stock(masked.input_ids, ids != 0, labels=masked.labels).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5).item())
        optimizer.step()
        schedule.step()
    assert [own for _, own in metrics(options["output"])] == pytest.approx([own.item() for own in losses], abs=1e-4)
    assert [own for _, own in metrics(options["output"], "grad_norm")] == pytest.approx(norms, rel=1e-4)
    name = "bert.encoder.layer.0.output.dense.weight"
    torch.testing.assert_close(weights(options["output"])[name], stock.state_dict()[name].cpu(), atol=1e-5, rtol=0)


def test_each_step_has_a_dropout_seed_of_its_own_which_follows_the_runs(options, tmp_path, monkeypatch):
    seeds, dropout_at = [], embeddings.dropout_at

    def noting(seed, site, rate):
        if rate:
            seeds.append(int(seed))
        return dropout_at(seed, site, rate)

    monkeypatch.setattr(embeddings, "dropout_at", noting)
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        mlmfast.train(**options | {"steps": 3, "output": tmp_path / name}, seed=seed, graph=False)
    assert len(seeds) == 9 and len(set(seeds)) == 6 and seeds[:3] == seeds[3:6]


def test_training_runs_the_kernels(options, triton_backend, launched):
    mlmfast.train(**options | {"steps": 1, "batch_tokens": 40, "data": corpora.corpus(Path(options["data"]), 2)})
    assert launched["attention_key_gradient"] == 2 and launched["cross_entropy"] == launched["sample"] == 1 + TRIALS


@pytest.mark.host
@pytest.mark.parametrize("kind", ["Roberta", "DistilBert", "ModernBert"])
def test_other_families_train(options, held_out, tmp_path, kind):
    model = corpora.checkpoint(tmp_path / kind, getattr(transformers, f"{kind}ForMaskedLM"))
    mlmfast.train(**options | {"model": model, "max_length": None}, eval_data=held_out, objective="mlm+sbo")
    (_, before), (_, after) = metrics(options["output"], "eval_loss")
    assert after < before
    with pytest.raises(UsageError, match="needs BERT's next-sentence head"):
        mlmfast.train(**options | {"model": model, "output": tmp_path / "other"}, objective="mlm+nsp")


def test_a_run_killed_in_the_middle_of_a_save_resumes_bit_for_bit(options, tmp_path):
    options |= {"objective": "mlm+sbo", "save_every": 3, "eval_every": 2, "keep_best": True, "lr": 0.03}
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(
        [sys.executable, "-c", KILLER, *corpora.arguments("train", **options)], env=os.environ | threads
    )
    assert killed.returncode == -signal.SIGKILL and metrics(options["output"])[-1][0] == 6
    transformers.AutoModelForMaskedLM.from_pretrained(options["output"])
    results = mlmfast.train(**options, resume=True)
    assert results == mlmfast.train(**options | {"output": tmp_path / "whole"}) == mlmfast.train(**options, resume=True)
    assert_same_run(options["output"], tmp_path / "whole")
    assert results["loss"] == min(own for _, own in metrics(options["output"], "eval_loss"))
    assert not list(options["output"].glob(".*"))


@pytest.mark.parametrize(
    ("number", "changes"),
    [
        (signal.SIGINT, {"objective": "mlm+nsp", "from_scratch": True, "vocab_size": 60}),
        (signal.SIGTERM, {"precision": "fp16", "micro_batch_tokens": 80}),
    ],
)
def test_a_signal_saves_first(options, tmp_path, monkeypatch, number, changes):
    options |= changes
    monkeypatch.setattr("mlmfast.training.start.new_tokenizer", lambda like, *_: like)  # Training one is random.
    mlmfast.train(**options | {"output": tmp_path / "whole"})
    at_step(monkeypatch, 5, lambda: signal.raise_signal(number))
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            mlmfast.train(**options)
    finally:
        signal.signal(number, before)
    monkeypatch.setattr("mlmfast.training.start.new_tokenizer", None)
    at_step(monkeypatch, 5, lambda: pytest.fail("the step was taken twice"))
    mlmfast.train(**options, resume=True)
    assert_same_run(options["output"], tmp_path / "whole")


@pytest.mark.host
def test_a_signal_during_the_last_save_lets_the_run_end(options, monkeypatch):
    move = folders.move_into_place
    monkeypatch.setattr(folders, "move_into_place", lambda *paths: (signal.raise_signal(signal.SIGTERM), move(*paths)))
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the signal was not deferred"))
    try:
        assert mlmfast.train(**options)["step"] == 8 and weights(options["output"])
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.host
def test_the_stored_state_is_format_version_3_and_a_newer_one_is_refused(options, monkeypatch):
    """docs/formats.md describes it. Changing any of this needs a new version, and a way to read this one."""
    at_step(monkeypatch, 4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mlmfast.train(**options, save_every=3, keep_best=True)
    with safe_open(path := options["output"] / "training_state.safetensors", "pt") as file:
        facts, tensors = (
            json.loads(file.metadata()["mlmfast"]),
            {own: file.get_tensor(own) for own in file.offset_keys()},
        )
    kinds = {name.partition("/")[0] for name in tensors if name.endswith("/model.bert.embeddings.LayerNorm.bias")}
    assert kinds == {"weight", "best", "step", "exp_avg", "exp_avg_sq"}
    assert list(facts["progress"]) == [
        "cursor",
        "step",
        "unlogged",
        "metrics_bytes",
        "scores",
        "best",
        "scaler",
        "eval_every",
        "stale",
        "gradient_norm",
    ]
    assert facts["format_version"] == 3
    save_file(tensors, path, {"mlmfast": json.dumps(facts | {"format_version": 4})})
    with pytest.raises(UsageError, match="its format is version 4"):
        mlmfast.train(**options, keep_best=True, resume=True)


@pytest.mark.parametrize("fault", ["full disk", "nan"])
def test_a_fault_leaves_the_last_checkpoint_whole(options, tmp_path, monkeypatch, fault):
    options |= {"save_every": 3, "graph": False}
    out, saved, take = options["output"], {}, TrainingStep.__call__

    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def strike():
        saved.update({path: path.read_bytes() for path in out.glob("*.safetensors")})
        if fault == "nan":
            monkeypatch.setattr(TrainingStep, "__call__", lambda *args: take(*args) * torch.nan)
        else:
            monkeypatch.setattr("mlmfast.training.state.save_file", full)

    at_step(monkeypatch, 5, strike)
    with pytest.raises((OSError, UsageError), match="the loss is nan at step 5" if fault == "nan" else "No space left"):
        mlmfast.train(**options)
    assert len(saved) == 2 and saved == {path: path.read_bytes() for path in out.rglob("*.safetensors")}
    monkeypatch.undo()
    monkeypatch.setenv("MLMFAST_CACHE", str(tmp_path / "cache"))
    mlmfast.train(**options, resume=True)
    mlmfast.train(**options | {"output": tmp_path / "whole"})
    assert_same_run(out, tmp_path / "whole")


@pytest.mark.host
@pytest.mark.parametrize("objective", ["mlm+nsp", "mlm+sbo"])
@pytest.mark.slow
def test_two_ranks_and_accumulation_give_one_ranks_losses(options, tmp_path, objective):
    options |= {"objective": objective, "masking": "span", "dropout": 0, "device": "cpu", "steps": 18, "log_every": 1}
    mlmfast.train(**options)
    shared = options | {"output": tmp_path / "shared", "micro_batch_tokens": 20}  # Some parts are empty.
    if objective == "mlm+nsp":
        mlmfast.train(**shared)
    else:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        printed = output_of(*launcher, "-m", "mlmfast", *corpora.arguments("train", **shared, json=True))
        assert json.loads(printed)["step"] == 18
    for name in ("loss", "eval_loss"):
        expected = [own for _, own in metrics(options["output"], name)]
        assert [own for _, own in metrics(shared["output"], name)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.host
def test_a_folder_that_is_not_this_runs_is_refused_with_the_difference(options, tmp_path, capsys):
    def refusal(**changes):
        return command(capsys, "train", code=2, **options | changes)

    command(capsys, "train", **options, tensorboard=True)
    before = {path: path.read_bytes() for path in options["output"].rglob("*.*")}
    assert any("tfevents" in path.name for path in before)
    assert "already holds this run; add --resume" in refusal()
    assert "--lr was 0.001 and is now 0.002" in refusal(lr=2e-3)
    assert "--masking was not given and is now word" in refusal(masking="word", resume=True)
    assert "--data has other content" in refusal(data=corpora.corpus(tmp_path / "b.txt", seed=1), resume=True)
    assert "holds something else (config.json)" in refusal(output=options["model"])
    assert before == {path: path.read_bytes() for path in options["output"].rglob("*.*")}
    new = {"output": tmp_path / "new"}
    assert "give --steps or --epochs, not both" in refusal(**new, epochs=1)
    assert "--max-length is 65, but the model's limit is 64" in refusal(**new, max_length=65)
    assert "--batch-tokens is 9, less than --max-length" in refusal(**new, batch_tokens=9)
    assert "--lr is -1.0, but must be a number from 0 on" in refusal(**new, lr=-1)
    assert "no such file" in refusal(**new, data="absent.txt")
    assert "is inside the data" in refusal(**new, data=tmp_path)
    assert "holds no config.json" in refusal(**new, model=tmp_path)
    transformers.BertConfig(hidden_act="gleu", num_hidden_layers=1, vocab_size=49).save_pretrained(tmp_path / "odd")
    assert "could not load its config: KeyError" in refusal(
        **new, model=tmp_path / "odd", from_scratch=True, vocab_size=60
    )
    (ids := tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 4]}')
    assert "ids.jsonl:1: token id 4 needs a --vocab-size above 4" in refusal(
        **new, data=ids, from_scratch=True, vocab_size=4
    )
    assert not new["output"].exists()


@pytest.mark.host
def test_a_running_run_keeps_its_folder(options, monkeypatch):
    def intrude():
        with pytest.raises(UsageError, match="in use by another process"):
            mlmfast.train(**options, resume=True)

    at_step(monkeypatch, 2, intrude)
    assert mlmfast.train(**options)["step"] == 8


@pytest.mark.host
def test_one_sentence_trains_without_evaluation_at_the_models_own_length(options, caplog):
    assert transformers.AutoTokenizer.from_pretrained(options["model"]).model_max_length > 1e29
    Path(options["data"]).write_text("ba be " * 40 + ".")
    assert mlmfast.train(**options | {"steps": None, "max_length": None, "log_every": 1}, epochs=3) == {"step": 3}
    assert "evaluation is skipped" in caplog.text and len(metrics(options["output"])) == 3


@pytest.mark.host
@pytest.mark.parametrize("kind", ["text", "ids"])
def test_from_scratch_with_a_new_tokenizer_and_a_config_alone(options, tmp_path, kind):
    config = transformers.RobertaConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16
    )
    config.save_pretrained(tmp_path / "config")
    if kind == "ids":
        options["data"] = tmp_path / "a.jsonl"
        options["data"].write_text("".join(json.dumps({"input_ids": list(range(at, 80))}) + "\n" for at in range(30)))
    mlmfast.train(**options | {"model": tmp_path / "config"}, from_scratch=True, vocab_size=320, masking="span")
    tokenizer, config = (own.from_pretrained(options["output"]) for own in (transformers.AutoTokenizer, type(config)))
    assert (config.vocab_size, config.pad_token_id) == (len(tokenizer), tokenizer.pad_token_id)
    assert tokenizer.tokenize("7 79" if kind == "ids" else " ka ke") == (
        ["7", "79"] if kind == "ids" else ["Ġka", "Ġke"]
    )


@pytest.mark.host
def test_the_span_head_is_taken_up_again(options, held_out, tmp_path):
    options |= {"objective": "mlm+sbo", "eval_data": held_out}
    ended = mlmfast.train(**options)
    mlmfast.train(**options | {"model": options["output"], "output": tmp_path / "next"}, seed=1)
    assert metrics(tmp_path / "next", "eval_loss")[0][1] == ended["loss"]


def test_evaluate_gives_stocks_figures_and_trains_own(options, held_out, capsys):
    Path(options["data"]).write_text("nu no ni ne na .\n" * 60)
    ended = mlmfast.train(**options, eval_data=held_out)
    options["data"] = held_out
    given = {"model": options["output"], "data": options["data"], "json": True, "precision": "fp32"}
    assert {"step": 8} | json.loads(command(capsys, "evaluate", **given, max_length=32)) == pytest.approx(ended)
    texts, tokenizer = ["ba be bi bo bu da de .", "ka ke kits ."] * 9, corpora.tokenizer()
    Path(options["data"]).write_text("\n\n".join(texts))
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    masked = mlmfast.MaskSampler.from_tokenizer(tokenizer, seed=4)(batch.input_ids, step=0)
    stock = transformers.AutoModelForMaskedLM.from_pretrained(options["output"])
    output, tokens = (
        stock(masked.input_ids, batch.attention_mask, labels=masked.labels),
        int((masked.labels >= 0).sum()),
    )
    expected = {
        "loss": output.loss.item(),
        "accuracy": (output.logits.argmax(2) == masked.labels).sum().item() / tokens,
    }
    assert json.loads(command(capsys, "evaluate", **given, seed=4)) == pytest.approx(
        expected | {"tokens": tokens}, 1e-4
    )


@pytest.mark.host
def test_evaluating_a_thousand_long_sequences_takes_constant_memory_and_repeats(tmp_path, capsys, monkeypatch):
    from mlmfast.training.objectives import MaskedLoss

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 512}
    given = {"model": corpora.checkpoint(tmp_path / "model", **sizes), "data": tmp_path / "a.txt", "device": "cpu"}
    given["data"].write_text(("ba be bi " * 170 + "\n") * 1000)
    first, held, forward = command(capsys, "evaluate", **given, json=True), [], MaskedLoss.forward

    def watched(self, inputs, **options):
        assert not torch.is_grad_enabled() and inputs["texts"].input_ids.numel() <= 2048
        held.append(tracemalloc.get_traced_memory()[0])
        return forward(self, inputs, **options)

    monkeypatch.setattr(MaskedLoss, "forward", watched)
    tracemalloc.start()
    try:
        assert command(capsys, "evaluate", **given, json=True) == first
    finally:
        tracemalloc.stop()
    assert json.loads(first)["tokens"] == 77_000 and held[-1] - held[25] < 500_000  # The ids alone are 4 MB.


@pytest.mark.host
def test_help_needs_no_torch_and_states_every_default():
    script = """
import sys, typer
from mlmfast.cli import app
for command in typer.main.get_command(app).commands.values():
    for own in command.params:
        assert own.help, own.name
        assert own.required or own.default is not None or isinstance(own.show_default, str), own.name
print("torch" in sys.modules)
"""
    assert output_of("-c", script) == "False\n"
