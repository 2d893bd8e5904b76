"""Runs every entry of the card's launch table at real models' widths, under all of the emulator's checks.

    python -m tests.emulator --card sm_80 python -m tests.emulator.sweep [--entries REGEX] [--settings JSON]

The emulator finds races and stray accesses. An output that is left unwritten holds NaN, and so fails its proof.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from mlmfast.kernels.triton_backend import launch
from mlmfast.selfcheck.proofs import Prover
from tests.emulator import EMULATED_CARD

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_FEW_PROGRAMS = 3  # An entry's cap on programs leaves its binary as it is. So few make their loops go round.


class Case(NamedTuple):
    title: str
    entries: str  # a pattern for those that it must launch
    proof: str
    arguments: dict[str, Any]
    dtype: torch.dtype = BF16
    allows_tf32: bool = False


# The lengths of each class of entries. Both kinds of loop get more rounds than any pipeline has stages, and a ragged
# last tile. Where every row must be a query, the two sides cannot differ.
_LENGTHS = {
    "to_32": {"queries": [32, 1, 17]},
    "to_128": {"queries": [128, 5], "keys": [77, 128]},
    "to_1024": {"queries": [330, 20], "keys": [20, 330]},
    "long": {"queries": [330, 20], "keys": [20, 1030]},
}
_BASE, _DROPOUT = {"heads": 12}, {"rate": 0.1}
_WIDE = {"heads": 6, "head_dim": 128}
_MINILM = {"heads": 12, "head_dim": 32}
_SHARED_KEYS = {"heads": 6, "sharing": 3}
_TERMS = {"bias": ["bias"], "tables": ["keys", "queries"]}


def _attention(title: str, suffix: str, arguments: dict[str, Any], dtype: torch.dtype = BF16, **more: Any) -> Case:
    return Case(f"{title}, {suffix}", rf"attention_\w+/{suffix}", "attention", arguments, dtype, **more)


def _attention_cases() -> Iterator[Case]:
    for length, sizes in _LENGTHS.items():
        yield _attention("BERT", f"{length}/plain", _BASE | sizes)
        yield _attention("BERT", f"{length}/dropout", _BASE | sizes | _DROPOUT)
        yield _attention("BERT in fp16", f"{length}/dropout", _BASE | sizes | _DROPOUT, FP16)
        yield _attention("MiniLM", f"{length}/plain", _MINILM | sizes)
        yield _attention("MiniLM", f"{length}/dropout", _MINILM | sizes | _DROPOUT)
        yield _attention("EuroBERT", f"{length}/plain", _SHARED_KEYS | sizes)
    for length, longest in (("to_128", 128), ("to_1024", 330), ("long", 1030)):
        sizes = {"queries": [longest, 9], "used": [longest - 3, 9], "window": 64}
        yield _attention("ModernBERT", f"{length}/plain", _BASE | sizes)
    yield _attention("ESM-2", "to_1024/plain", {"heads": 20, "head_dim": 24} | _LENGTHS["to_1024"])

    sizes = {"queries": [170, 20], "keys": [20, 170]}
    yield _attention("heads of 128", "wide", _WIDE | sizes)
    yield _attention("heads of 128, dropout", "wide", _WIDE | sizes | _DROPOUT)
    yield _attention("EuroBERT-2.1B", "wide", _SHARED_KEYS | {"head_dim": 128} | sizes)
    yield _attention("BERT, dropout", "fp32", _BASE | sizes | _DROPOUT, FP32)
    yield _attention("BERT in TF32", "fp32", _BASE | sizes, FP32, allows_tf32=True)
    yield _attention("MiniLM", "fp32", _MINILM | sizes, FP32)
    yield _attention("ModernBERT", "fp32", _BASE | {"queries": [170, 9], "window": 64}, FP32)
    yield _attention("heads of an odd width", "fp32", {"queries": [70, 9], "head_dim": 25}, FP32)
    yield _attention("heads of 128", "fp32_wide", _WIDE | sizes | _DROPOUT, FP32)

    for kind, terms in _TERMS.items():
        title = "MPNet" if kind == "bias" else "DeBERTa"
        sizes = {"queries": [200 if kind == "bias" else 100, 9], "terms": terms}
        yield _attention(title, f"narrow/{kind}", _BASE | sizes)
        yield _attention(f"{title}, dropout", f"narrow/{kind}", _BASE | sizes | _DROPOUT)
        yield _attention("heads of 128", f"wide/{kind}", _WIDE | sizes | _DROPOUT)
        sizes = {"queries": [70, 9], "terms": terms}
        yield _attention(title, f"fp32/{kind}", _BASE | sizes | _DROPOUT, FP32)
        yield _attention("heads of 128", f"fp32_wide/{kind}", _WIDE | sizes | _DROPOUT, FP32)


def _row_cases() -> Iterator[Case]:
    for dtype in (BF16, FP32):

        def case(entries: str, proof: str, dtype: torch.dtype = dtype, **arguments: Any) -> Case:
            sizes = ", ".join(f"{name} {value}" for name, value in arguments.items())
            return Case(f"{proof} in {str(dtype).removeprefix('torch.')}, {sizes}", entries, proof, arguments, dtype)

        for width in (77, 128, 384, 768, 1024):
            rows = 100_000 // max(width, 128)
            yield case("embeddings|norm_backward|table_gradients", "embeddings", rows=rows, width=width, rate=0.1)
            yield case("residual_norm|norm_backward", "residual_norm", rows=rows, width=width, rate=0.1)
            yield case("residual_norm|pre_norm_backward", "pre_norm", rows=rows, width=width)
            yield case("bias_activation(_backward)?", "bias_activation", rows=45, width=4 * width)
            yield case("gather_rows", "gather_rows", rows=rows, width=width)
            yield case("column_sum", "column_sum", rows=90, width=3 * width)
            if dtype is not FP32:
                yield case("embeddings|norm_backward", "embedded_stream", rows=rows, width=width, rate=0.1)
                yield case("residual_norm|norm_backward", "post_norm_stream", rows=rows, width=width, rate=0.1)
        yield case("table_gradients", "embeddings", rows=2500, width=128, words=30522)
        yield case("residual_norm|pre_norm_backward", "rms_norm", rows=33, width=2304)
        yield case("gated_activation(_backward)?", "gated_activation", rows=45, width=1152, rate=0.1)
        yield case("gated_activation(_backward)?", "gated_activation", rows=45, width=3072, function="silu")
        yield case("rotary", "rotary", rows=45, heads=12, head_dim=64)
        yield case("rotary", "rotary", rows=45, heads=20, head_dim=24)
        for classes in (33, 30522, 250_002):
            yield case("cross_entropy", "cross_entropy", rows=4, width=16, classes=classes)
        yield case("cross_entropy", "cross_entropy", rows=4, width=16, classes=50368, smoothing=0.1, per_row=True)


CASES = [*_attention_cases(), *_row_cases()]


def entries_of(case: Case, table: dict[str, launch.Settings]) -> set[str]:
    return {entry for entry in table if re.fullmatch(case.entries, entry)}


class _WatchedTable(dict[str, launch.Settings]):
    def __init__(self, table: dict[str, launch.Settings]) -> None:
        super().__init__(table)
        self.used: set[str] = set()

    def __getitem__(self, entry: str) -> launch.Settings:
        self.used.add(entry)
        settings = super().__getitem__(entry)
        return settings | {"programs": _FEW_PROGRAMS} if "programs" in settings else settings


@contextmanager
def _tf32(is_allowed: bool) -> Iterator[None]:
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        products.fp32_precision = before


def finding(case: Case, table: dict[str, launch.Settings]) -> str | None:
    """What is wrong with this case under this table, if anything is."""
    watched = _WatchedTable(table)
    with patch.object(launch, "table", lambda name: watched), _tf32(case.allows_tf32):
        try:
            shares = getattr(Prover("cuda", case.dtype), case.proof)(**case.arguments)
        except Exception as error:  # such as a fault on the card, or a kernel that does not fit it
            return f"{type(error).__name__}: {error}"
    if unused := entries_of(case, table) - watched.used:
        return f"it never launched {', '.join(sorted(unused))}"
    # The reference has no TF32 here, so such a case is held only to results that were written.
    most = torch.finfo().max if case.allows_tf32 else 1
    wrong = [f"{name} uses {share:.3g} of its tolerance" for name, share in shares.items() if not share <= most]
    return "; ".join(wrong) or None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entries", default=".*", help="only the entries that this matches whole")
    parser.add_argument("--settings", type=json.loads, help="try these in place of those entries' own")
    options = parser.parse_args()
    if EMULATED_CARD is None:
        parser.error("the sweep needs the emulator's checks: start it with `python -m tests.emulator`")
    table = launch.table(launch.architecture(torch.device("cuda", 0)))
    chosen = {entry for entry in table if re.fullmatch(options.entries, entry)}
    if options.settings is not None:
        table = table | dict.fromkeys(chosen, options.settings)
    cases = [case for case in CASES if entries_of(case, table) & chosen]
    if not chosen or (missed := chosen.difference(*(entries_of(case, table) for case in cases))):
        parser.error(f"no case launches {', '.join(sorted(missed)) if chosen else 'an entry of that name'}")
    failures = 0
    for case in cases:
        problem = finding(case, table)
        failures += problem is not None
        print(f"{case.title}: {problem or 'clean'}", flush=True)
    print(f"{EMULATED_CARD}: {len(chosen)} entries in {len(cases)} cases, of which {failures} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
