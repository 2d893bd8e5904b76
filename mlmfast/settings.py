"""The options of the commands and of their Python functions, with their defaults. Importing this needs no torch."""

import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.option_values import Checked, ConfigChanges, Labels, Numbers, option_name

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Data = Paths | Iterable[Any]  # or a table in memory: a list of dicts, a DataFrame or a `datasets.Dataset`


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
    RTD = "rtd"


class Schedule(StrEnum):
    LINEAR = "linear"
    COSINE = "cosine"
    CONSTANT = "constant"
    WSD = "wsd"


class Optimizer(StrEnum):
    ADAMW = "adamw"
    MUON = "muon"


class Size(StrEnum):
    TINY = "tiny"
    SMALL = "small"
    BASE = "base"
    LARGE = "large"


class TokenizerRules(StrEnum):
    BYTES = "bytes"
    MODEL = "model"


class Task(StrEnum):
    CLASSIFY = "classify"
    MULTILABEL = "multilabel"
    REGRESS = "regress"
    TAG = "tag"
    EMBED = "embed"


class Role(StrEnum):
    EMBEDDER = "embedder"
    RERANKER = "reranker"


class Split(StrEnum):
    WORDS = "words"
    CHARACTERS = "characters"


class ClassWeights(StrEnum):
    BALANCED = "balanced"


class Pooling(StrEnum):
    CLS = "cls"
    MEAN = "mean"
    MAX = "max"


class LongTexts(StrEnum):
    CUT = "cut"
    WINDOWS = "windows"
    REFUSE = "refuse"


class Combine(StrEnum):
    MEAN = "mean"
    CONCAT = "concat"


@dataclass(frozen=True, kw_only=True)
class TableOptions(Checked):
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
        super().__post_init__()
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


def _listed(numbers: Numbers) -> str:
    return ",".join(f"{number:g}" for number in numbers)


def _check_mask_shares(shares: Numbers | None) -> None:
    if shares is not None and not (len(shares) == 3 and min(shares) >= 0 and round(sum(shares), 6) in (1, 100)):
        raise UsageError(
            f"--mask-shares is {_listed(shares)}, but must be the three shares of [MASK], of random and of unchanged "
            "tokens, which add up to 1 or to 100"
        )


@dataclass(frozen=True, kw_only=True)
class LabelOptions(TableOptions):
    skip_label: Labels | None = None
    keep_label: Labels | None = None
    rename_label: Labels | None = None
    label_separator: str | None = None
    split: Split | None = None
    negative_column: str | None = None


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
    long_texts: LongTexts = LongTexts.CUT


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
    long_texts: LongTexts = LongTexts.CUT
    chunk_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_exclusive(("prompt", "prompt_name"))
        self._check_exclusive(("word", "prompt_name"), ("word", "truncate_dim"), ("dimensions", "projection"))
        self._check_exclusive(("word", "chunk_tokens"))
        if self.word is not None and self.long_texts is LongTexts.REFUSE:
            raise UsageError("--word reads a long text in windows, so --long-texts cannot refuse one")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Checked):
    model: Labels
    revision: str | None = None
    device: str = "auto"
    precision: Precision = Precision.AUTO
    max_length: int | None = None
    long_texts: LongTexts = LongTexts.CUT
    host: str = "127.0.0.1"
    port: int = 8000
    without_key: bool = False
    max_request_bytes: int = 2_000_000
    max_request_texts: int = 2048
    max_waiting_texts: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.model)) < len(self.model):
            raise UsageError("--model names one model twice")
        if self.revision is not None and len(self.model) > 1:
            raise UsageError("--revision is for one --model; for several, give their folders")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ModelSettings, LabelOptions):
    data: Data
    role: Role | None = None
    seed: int = 0
    masking: Masking = Masking.TOKEN
    mask_rate: float = 0.15
    mask_shares: Numbers | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_mask_shares(self.mask_shares)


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
    lr: float | None = None  # training/recipes.py has the defaults of these six.
    optimizer: Optimizer | None = None
    betas: Numbers | None = None
    schedule: Schedule | None = None
    warmup: float | None = None
    decay: float | None = None
    weight_decay: float = 0.01
    clip: float = 1.0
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
    report_to: Labels | None = None
    shard_optimizer: bool = False
    gradient_checkpointing: bool = False
    graph: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.precision.check_trainable()
        self._check_exclusive(("steps", "epochs"), ("batch_tokens", "batch_size"))
        if self.betas is not None and not (len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)):
            raise UsageError(f"--betas is {_listed(self.betas)}, but must be two numbers from 0 to below 1")
        if self.best_metric is not None or self.patience is not None:
            object.__setattr__(self, "keep_best", True)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(FitSettings):
    model: str | None = None  # type: ignore[assignment]
    data_weights: Numbers | None = None
    objective: Objective = Objective.MLM
    generator: str | None = None
    masking: Masking | None = None
    mask_rate: float = 0.15
    mask_shares: Numbers | None = None
    from_scratch: bool = False
    size: Size | None = None
    config: ConfigChanges | None = None
    vocab_size: int | None = None
    tokenizer_rules: TokenizerRules | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_mask_shares(self.mask_shares)
        if self.data_weights is not None and not all(0 < weight < math.inf for weight in self.data_weights):
            raise UsageError(f"--data-weights is {_listed(self.data_weights)}, but each must be a number above 0")
        if self.generator is not None and self.objective is not Objective.RTD:
            raise UsageError("--generator is for --objective rtd")
        self._check_the_start()

    def _check_the_start(self) -> None:
        self._check_exclusive(("model", "size"), ("revision", "size"))
        if self.model is None and self.size is None:
            raise UsageError(f"give --model, or for a new one --from-scratch and a --size: {', '.join(Size)}")
        if self.size is not None and not self.from_scratch:
            raise UsageError("--size makes a new model, which needs --from-scratch")
        if self.vocab_size is not None and not self.from_scratch:
            raise UsageError("--vocab-size trains a new tokenizer, which needs --from-scratch")
        if self.tokenizer_rules is not None and not self.trains_a_tokenizer:
            raise UsageError("--tokenizer-rules is for a new tokenizer, which needs --from-scratch and --vocab-size")
        if self.tokenizer_rules is TokenizerRules.MODEL and self.model is None:
            raise UsageError("--tokenizer-rules model needs a --model to take them from")
        for key in self.config or {}:
            if self.trains_a_tokenizer and (key == "vocab_size" or key.endswith("_token_id")):
                raise UsageError(
                    f"--config sets {key}, which the new tokenizer decides; for its size give --vocab-size"
                )

    @property
    def trains_a_tokenizer(self) -> bool:
        return self.vocab_size is not None or self.size is not None


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(FitSettings, LabelOptions):
    task: Task
    class_weights: ClassWeights | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_weights is not None and self.task in (Task.REGRESS, Task.EMBED):
            raise UsageError(f"--class-weights needs classes, and --task {self.task} has none")
        for name in ("query_prompt", "document_prompt", "negative_column"):
            if getattr(self, name) is not None and self.task is not Task.EMBED:
                raise UsageError(f"{option_name(name)} is for --task embed")
