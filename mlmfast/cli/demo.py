"""`mlmfast demo`."""

import json
import logging
from typing import Annotated, Any

import typer

from mlmfast.cli.display import messages, reporting, results
from mlmfast.cli.options import DeviceOption, JsonOption, PrecisionOption
from mlmfast.errors import UsageError
from mlmfast.settings import Precision


def demo(
    steps: Annotated[int, typer.Option(min=1, max=10**6, help="Optimiser steps.")] = 100,
    batch_size: Annotated[int, typer.Option(min=1, max=1024, help="Paragraphs in a step.")] = 32,
    device: DeviceOption = "auto",
    precision: PrecisionOption = Precision.AUTO,
    max_length: Annotated[int, typer.Option(help="The most tokens in a sequence.")] = 128,
    as_json: JsonOption = False,
) -> None:
    """Adapt a small pretrained BERT to Python's help topics, and compare the speed with stock transformers."""
    import transformers

    from mlmfast.cli import demo_run as task
    from mlmfast.devices import resolve_device, training_dtype
    from mlmfast.ops.backend import describe_backend, select_backend

    target = resolve_device(device)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype, name = training_dtype(precision, target), task.MODEL
    try:
        backend = select_backend(target, dtype).NAME
        description = describe_backend(target, dtype)
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from error
    try:
        loaded = task.pretrained()
    except OSError as error:
        messages.print(f"Could not download {name}: {str(error).splitlines()[0]}")
        messages.print("Training a small model from scratch instead.")
        loaded, name = task.untrained(), "a small BERT from scratch"
    try:
        job = task.Demo(*loaded, device=target, dtype=dtype, steps=steps, batch_size=batch_size, max_length=max_length)
    except ValueError as error:
        raise UsageError(str(error)) from error

    messages.print(
        f"Training {name} on {len(job.texts):,} paragraphs ({len(job.held_out)} held out), with {description}."
    )
    loss_before, words_before = job.held_out_loss(), job.fill()
    with reporting():
        for step, loss in enumerate(job.train(), 1):
            logging.getLogger("mlmfast").info(
                "loss %.3f", loss, extra={"activity": "step", "done": step, "total": steps}
            )
    loss_after, words_after = job.held_out_loss(), job.fill()
    messages.print("Timing mlmfast and stock transformers, in turns on the same batches.")
    speeds = job.speeds()
    report = {
        "model": name,
        "backend": backend,
        "device": str(target),
        "dtype": str(dtype).removeprefix("torch."),
        "tokens_per_second": {"mlmfast": speeds.ours, "transformers": speeds.stock},
        "ratio": speeds.ratio,
        "held_out_loss": {"before": loss_before, "after": loss_after},
        "fills": [
            {"text": text, "before": before, "after": after}
            for text, before, after in zip(task.PROMPTS, words_before, words_after, strict=True)
        ],
    }
    results.print(json.dumps(report) if as_json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
    ours, stock = report["tokens_per_second"].values()
    ratio = report["ratio"]
    before, after = report["held_out_loss"].values()
    return "\n".join(
        [
            f"backend        {report['backend']} ({report['device']}, {report['dtype']})",
            f"tokens/s       {ours:,.0f} with mlmfast, {stock:,.0f} with stock transformers ({ratio:.1f}x)",
            "               So small a model is nearly all vocabulary head, which gains most. Larger ones gain less.",
            f"held-out loss  {before:.3f} -> {after:.3f}",
            *(f"  {fill['text']:32} {fill['before']} -> {fill['after']}" for fill in report["fills"]),
        ]
    )
