"""Each option's one meaning, and commands whose options are the fields of a settings class."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any

import typer

from mlmfast.option_values import ConfigChanges, Labels, Numbers
from mlmfast.settings import Data, PathLike, Precision

# The help, and what a default of None stands for.
_HELP: dict[str, tuple[str, str | None]] = {
    "model": ("A checkpoint's folder, or its name on the Hugging Face hub.", "none, with --size"),
    "revision": ("A branch, tag or commit of a model on the hub.", "main"),
    "query": ("What the texts should answer.", None),
    "top_k": ("Keep this many of the best.", "all"),
    "data": ("A file or a folder, compressed or not. Give it again for more.", None),
    "data_weights": ("The share of tokens from each --data, such as 0.7,0.3.", "all text counts alike"),
    "eval_data": ("What to evaluate on.", "one in twenty of --data's texts, at most 2,000"),
    "input": ("A file or a folder of texts. Give it again for more.", None),
    "output": ("Where the result goes.", "standard output"),
    "task": (
        "For a text or a pair, one class, any number of labels or a number; a tag for each word; or a vector.",
        None,
    ),
    "role": ("Score the model as this, on pairs of texts.", "by its head; embedder for a sentence-transformers model"),
    "query_prompt": ("For embed, put this before each first text, and save it.", "the checkpoint's own"),
    "document_prompt": ("For embed, put this before the other texts, and save it.", "the checkpoint's own"),
    "objective": ("Masked tokens: alone, with next sentences or with span boundaries. Or replaced tokens.", None),
    "generator": ("For rtd, the masked LM that draws the replacements.", "the one saved with --model, or a new one"),
    "masking": ("The unit that is hidden.", "token; span under mlm+sbo"),
    "mask_rate": ("The share of tokens to predict.", None),
    "mask_shares": ("Of those, the shares that become [MASK], become a random token, and stay.", "80,10,10"),
    "from_scratch": ("Train new weights: of a --size, or with the config and the tokenizer of --model.", None),
    "size": ("With --from-scratch, make a ModernBERT of this size, and a tokenizer for --data.", "--model's"),
    "config": ("Change the model's config: KEY=VALUE. Give it again for more.", "none"),
    "vocab_size": ("With --from-scratch, train a tokenizer of this size.", "by --size; or --model's tokenizer"),
    "tokenizer_rules": ("Of a new tokenizer: lossless byte-level BPE, or those of --model's own.", "bytes"),
    "steps": ("Optimiser steps.", "as many as --epochs needs"),
    "epochs": ("Passes over the data.", "1 for train, 3 for finetune"),
    "batch_tokens": ("Tokens in one optimiser step, over all ranks.", "8192 for train"),
    "batch_size": ("Sequences in one optimiser step, over all ranks.", "32 for finetune"),
    "micro_batch_tokens": ("About the most tokens that a device takes at once.", "16384 on a GPU, 4096 elsewhere"),
    "lr": ("The highest learning rate.", "1e-4 for train, 5e-5 for finetune; from scratch, by the model"),
    "optimizer": ("Muon is for the layers' matrices, with AdamW for the rest.", "adamw; from scratch, by the model"),
    "betas": ("AdamW's.", "0.9,0.999; from scratch 0.9,0.98"),
    "schedule": ("How the rate falls; wsd stays, and decays at the end.", "linear; wsd from scratch"),
    "warmup": (
        "The share of steps over which the rate rises; from 1 on, their number.",
        "0.1; from scratch 0.2, and at most 2000 steps",
    ),
    "decay": ("Under wsd, the share of steps over which it falls; from 1 on, their number.", "0.2"),
    "weight_decay": ("Biases and norms get none.", None),
    "clip": ("The limit on the gradient's norm; 0 for none.", None),
    "dropout": ("Every dropout rate of the model.", "the model's own"),
    "seed": ("Sets everything that is random.", None),
    "eval_every": (
        "Steps between evaluations.",
        "a tenth of the run: at least 100, or with --keep-best at most an epoch",
    ),
    "keep_best": ("End with the weights that evaluated best, not the last.", None),
    "best_metric": ("The score that --keep-best goes by; implies it.", "loss for train, the task's first for finetune"),
    "patience": ("Stop after this many evaluations that are no better; implies --keep-best.", "never"),
    "class_weights": ("Make rare classes count as much in the loss as common ones.", "none"),
    "save_every": ("Steps between checkpoints.", None),
    "log_every": ("Steps between lines of metrics.jsonl.", None),
    "resume": ("Go on from the last checkpoint in --output, if it has one. More --steps lengthen a wsd run.", None),
    "tensorboard": ("Also write TensorBoard's logs.", None),
    "report_to": ("Also log to this tracker of accelerate's, such as wandb. Give it again for more.", "none"),
    "shard_optimizer": ("Under torchrun, keep each part of the optimiser's state on one rank alone.", None),
    "gradient_checkpointing": ("Compute each layer's activations again for the backward pass, to save memory.", None),
    "graph": ("On one GPU with --batch-tokens, replay each step as a CUDA graph.", None),
    "pooling": ("How a text's tokens become one vector.", "the checkpoint's own, or mean"),
    "layers": ("Hidden layers, such as -4,-3,-2,-1; 0 is the embeddings.", None),
    "combine": ("How several layers become one vector.", None),
    "normalize": ("Give each vector a length of 1.", "the checkpoint's own, or no"),
    "prompt": ("Put this before every text, such as 'query: '.", "the checkpoint's own, or none"),
    "prompt_name": ("Use the prompt that the checkpoint saves under this name.", "none"),
    "truncate_dim": ("Keep this many of each vector's first numbers.", "the checkpoint's own, or all"),
    "word": ("Embed this word where each text first has it, not the whole text.", "the whole text"),
    "chunk_tokens": (
        "Write a row for each passage of at most this many tokens. A text file is then one document.",
        "none",
    ),
    "long_texts": ("What to do with a text past --max-length: cut it, read it in windows, or refuse it.", None),
    "host": ("The address to listen on. Any but the loopback needs MLMFAST_API_KEY or --without-key.", None),
    "port": ("The port to listen on; 0 takes a free one.", None),
    "without_key": ("Serve other machines though MLMFAST_API_KEY is not set.", None),
    "max_request_bytes": ("The limit on a request's body.", None),
    "max_request_texts": ("The limit on the texts of one request.", None),
    "max_waiting_texts": ("Past this many texts that wait, a request gets status 429.", None),
    "dimensions": ("Reduce the vectors to this many, by a PCA that is saved as NAME.pca.npz.", "all"),
    "projection": ("Reduce the vectors by a .pca.npz file that --dimensions saved.", "none"),
    "plot": ("Draw the first two principal components in this image file.", "none"),
    "device": ("cpu, cuda, cuda:1, mps and so on; auto takes a GPU if there is one.", None),
    "precision": (
        "Of the arithmetic; auto is bf16 on a GPU and for training on a CPU that has it, else fp32. "
        "int8 is for inference on a CPU.",
        None,
    ),
    "max_length": ("The most tokens in a sequence.", "the model's limit; at most 512 for masked training"),
    "files": ("Of a folder, read the files that match this, such as '*.txt'.", "all that may hold data"),
    "format": ("Of the input files.", "by each file's name"),
    "encoding": ("Of the input files, such as cp1252 or utf-16.", "utf-8"),
    "sheet": ("A workbook's sheet, by its name or its number from 1.", "the only one with data"),
    "quoting": ("Whether quotes in a CSV or TSV file enclose cells, or are text.", "inferred"),
    "gaps": ("Whether the gaps in an aligned FASTA file are kept as tokens.", "ask"),
    "header": ("Whether a table's first row names its columns.", "inferred"),
    "text_column": ("A column's name, or its number from 1.", "inferred"),
    "pair_column": ("The column of a pair's second text.", "inferred"),
    "label_column": ("The column of the label or tag; for multilabel, also several with commas between.", "inferred"),
    "negative_column": ("For an embedder, the column of a text that does not fit the first.", "inferred"),
    "skip_label": ("Leave out the rows that have this label. Give it again for more.", "none"),
    "keep_label": ("Take this for a class, though it looks like a missing value or a slip.", "none"),
    "rename_label": ("Read one label as another: OLD=NEW. Give it again for more.", "none"),
    "label_separator": ("What stands between the labels in a cell, for multilabel.", "inferred"),
    "split": ("Where an entity's characters are only a part of a word: tag whole words, or each character.", "ask"),
    "id_column": ("Carry this column's values into the output.", "none"),
}
_TYPES: dict[Any, Any] = {
    Data: list[str],
    Data | None: list[str] | None,
    Labels: list[str],
    Labels | None: list[str] | None,
    Numbers | None: str | None,
    ConfigChanges | None: list[str] | None,
    PathLike: str,
    PathLike | None: str | None,
}


def _option(name: str, default: Any = MISSING) -> Any:
    text, otherwise = _HELP[name]
    return typer.Option(help=text, show_default=otherwise if default is None and otherwise else True)


DeviceOption = Annotated[str, _option("device")]
PrecisionOption = Annotated[Precision, _option("precision")]
ModelOption = Annotated[str, _option("model")]
RevisionOption = Annotated[str | None, _option("revision", None)]
MaxLengthOption = Annotated[int | None, _option("max_length", None)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def _parameter(field: Field[Any]) -> inspect.Parameter:
    annotation: Any = Annotated[_TYPES.get(field.type, field.type), _option(field.name, field.default)]
    default = inspect.Parameter.empty if field.default is MISSING else field.default
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_options_of(settings: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For a command that takes `**options`. They are listed in the order of the help above."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [own for own in inspect.signature(command).parameters.values() if own.kind is own.KEYWORD_ONLY]
        parameters = [*map(_parameter, sorted(fields(settings), key=lambda field: list(_HELP).index(field.name))), *own]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
