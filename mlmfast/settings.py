"""The options of the commands and of their Python functions, with their defaults. Importing this needs no torch."""

import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from numbers import Integral, Real
from typing import Any, get_args

from mlmfast.errors import UsageError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Data = Paths | Iterable[Any]  # or a table in memory: a list of dicts, a DataFrame or a `datasets.Dataset`
Labels = Sequence[str]


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    INT8 = "int8"

    def check_trainable(self) -> None:
        if self is Precision.INT8:
            raise UsageError("--precision int8 is for inference; train in fp32, bf16 or fp16")


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"
    WORKBOOK = "workbook"
    CONLL = "conll"
    CONLLU = "conllu"
    FASTA = "fasta"


class Masking(StrEnum):
    TOKEN = "token"
    WORD = "word"
    SPAN = "span"


class Objective(StrEnum):
    MLM = "mlm"
    NSP = "mlm+nsp"
    SBO = "mlm+sbo"


class Schedule(StrEnum):
    LINEAR = "linear"
    COSINE = "cosine"
    CONSTANT = "constant"


class Task(StrEnum):
    CLASSIFY = "classify"
    MULTILABEL = "multilabel"
    REGRESS = "regress"
    TAG = "tag"


class Split(StrEnum):
    WORDS = "words"
    CHARACTERS = "characters"


class ClassWeights(StrEnum):
    BALANCED = "balanced"


class Pooling(StrEnum):
    CLS = "cls"
    MEAN = "mean"
    MAX = "max"


class Combine(StrEnum):
    MEAN = "mean"
    CONCAT = "concat"


# Each number's least and greatest value, where they are not the usual ones.
_USUAL_RANGE = (1, 10**9)
_RANGES = {
    **dict.fromkeys(("lr", "warmup", "weight_decay", "clip"), (0, math.inf)),
    **dict.fromkeys(("batch_size", "max_length"), (1, 10**6)),
    **dict.fromkeys(("batch_tokens", "micro_batch_tokens"), (1, 10**8)),
    "vocab_size": (1, 10**7),
    "epochs": (1e-9, 10**6),
    "seed": (0, 2**63 - 1),
    "dropout": (0, 0.99),
    "mask_rate": (1e-9, 1),
}


def option_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def choice(kind: Any, name: str, value: Any) -> Any:
    if value not in list(kind):
        raise UsageError(f"{name} is {value!r}, but must be one of {', '.join(kind)}")
    return kind(value)


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    files: str | None = None
    format: Format | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    quoting: bool | None = None
    gaps: bool | None = None
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None

    def __post_init__(self) -> None:
        """Checks every field, of subclasses too, and gives it its own type."""
        for field in fields(self):
            value, kinds = getattr(self, field.name), get_args(field.type) or (field.type,)
            if value is not None or type(None) not in kinds:
                object.__setattr__(self, field.name, _checked(field.name, value, kinds))
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding is {self.encoding!r}, but must be one such as cp1252 or utf-16") from None

    @property
    def given_columns(self) -> dict[str, str]:
        """By role, those that an option names."""
        named = {role: getattr(self, f"{role}_column", None) for role in ("text", "pair", "label", "id")}
        return {role: name for role, name in named.items() if name is not None}

    def _check_exclusive(self, *pairs: tuple[str, str]) -> None:
        for first, second in pairs:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise UsageError(f"give {option_name(first)} or {option_name(second)}, not both")


def _checked(name: str, value: Any, kinds: tuple[Any, ...]) -> Any:
    if isinstance(kinds[0], type) and issubclass(kinds[0], StrEnum):
        return choice(kinds[0], option_name(name), value)
    if kinds[0] in (int, float):
        least, most = _RANGES.get(name, _USUAL_RANGE)
        is_number: bool = isinstance(value, Integral if kinds[0] is int else Real)
        if not (is_number and least <= value <= most and math.isfinite(value)):
            kind, end = "an integer" if kinds[0] is int else "a number", "on" if most == math.inf else f"to {most:,}"
            raise UsageError(f"{option_name(name)} is {value!r}, but must be {kind} from {least} {end}")
        return kinds[0](value)
    if kinds[0] == Labels:
        return tuple(map(str, [value] if isinstance(value, str | Real) else value)) or None
    return str(value) if kinds in ((str,), (str, type(None))) else value


@dataclass(frozen=True, kw_only=True)
class LabelOptions(TableOptions):
    skip_label: Labels | None = None
    keep_label: Labels | None = None
    rename_label: Labels | None = None
    label_separator: str | None = None
    split: Split | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSettings(TableOptions):
    model: str
    revision: str | None = None
    device: str = "auto"
    precision: Precision = Precision.AUTO
    max_length: int | None = None


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ModelSettings):
    input: Data
    output: PathLike | None = None
    id_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class RerankSettings(PredictSettings):
    query: str
    top_k: int | None = None


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(ModelSettings):
    input: Data
    output: PathLike
    pooling: Pooling | None = None
    layers: str = "-1"
    combine: Combine = Combine.MEAN
    normalize: bool | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    truncate_dim: int | None = None
    word: str | None = None
    dimensions: int | None = None
    projection: PathLike | None = None
    plot: PathLike | None = None
    id_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_exclusive(("prompt", "prompt_name"))
        self._check_exclusive(("word", "prompt_name"), ("word", "truncate_dim"), ("dimensions", "projection"))


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ModelSettings, LabelOptions):
    data: Data
    seed: int = 0
    masking: Masking = Masking.TOKEN
    mask_rate: float = 0.15


@dataclass(frozen=True, kw_only=True)
class FitSettings(ModelSettings):
    data: Data
    output: PathLike
    eval_data: Data | None = None
    steps: int | None = None
    epochs: float | None = None
    batch_tokens: int | None = None
    batch_size: int | None = None
    micro_batch_tokens: int | None = None
    lr: float = 1e-4
    warmup: float = 0.1
    weight_decay: float = 0.01
    clip: float = 1.0
    schedule: Schedule = Schedule.LINEAR
    dropout: float | None = None
    seed: int = 0
    eval_every: int | None = None
    keep_best: bool = False
    best_metric: str | None = None
    patience: int | None = None
    save_every: int = 1000
    log_every: int = 10
    resume: bool = False
    tensorboard: bool = False
    graph: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.precision.check_trainable()
        self._check_exclusive(("steps", "epochs"), ("batch_tokens", "batch_size"))
        if self.best_metric is not None or self.patience is not None:
            object.__setattr__(self, "keep_best", True)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(FitSettings):
    objective: Objective = Objective.MLM
    masking: Masking | None = None
    mask_rate: float = 0.15
    from_scratch: bool = False
    vocab_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(FitSettings, LabelOptions):
    task: Task
    lr: float = 5e-5
    class_weights: ClassWeights | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_weights is not None and self.task is Task.REGRESS:
            raise UsageError("--class-weights needs classes, and --task regress has none")
