"""Searches launch settings on a card, and rewrites that card's table in mlmfast/kernels/triton_backend/tables.

    python -m benchmarks.tune [--only REGEX] [--rankings FILE]

Candidates are compiled first, on all cores. One that spills or exceeds the card's shared memory is never timed.
Run the kernel tests afterwards: the tuner measures speed alone.
"""

import argparse
import json
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import machine_code
from benchmarks.timing import device_seconds
from benchmarks.workloads import Workload, workload
from mlmfast.kernels.triton_backend import launch
from mlmfast.kernels.triton_backend.launch import Settings

Timer = Callable[[Workload, torch.device], float]
Ranking = list[tuple[float, Settings]]
_FINALISTS = 4


def _grid(**choices: tuple[int, ...]) -> list[Settings]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _attention_candidates(kernel: str, case: str) -> Iterator[Settings]:
    own, other = ("BLOCK_K", "BLOCK_Q") if kernel == "attention_key_gradient" else ("BLOCK_Q", "BLOCK_K")
    is_fp32 = case.startswith("fp32")  # Each factor is held in two parts, so the tiles are smaller.
    shapes = {
        "fp32": [(16, 4), (32, 2), (32, 4), (64, 4), (128, 8)],
        "fp32_wide": [(16, 4), (16, 8), (32, 8), (64, 4)],
        "to_32": [(32, 1), (32, 2), (64, 4)],
    }.get(case, [(64, 4), (128, 4), (128, 8)])
    steps = (16, 32, 64) if is_fp32 else {"to_32": (32,), "wide": (32, 64)}.get(case, (32, 64, 128))
    for (block, warps), step, stages in product(shapes, steps, (1, 2) if is_fp32 or case == "to_32" else (2, 3)):
        settings = {own: block, other: step, "num_warps": warps, "num_stages": stages}
        yield settings
        # Caps at which one more block fits a multiprocessor, where the accumulators leave room for them.
        if not is_fp32 and case != "wide" and step <= 64 and block == 16 * warps:
            yield from (settings | {"maxnreg": cap} for cap in ((128,) if warps == 8 else (168, 128)))


def _distance_candidates(kernel: str) -> Iterator[Settings]:
    """Their tiles are square."""
    programs = [{"programs": 528}, {"programs": 1056}] if kernel == "attention_distance_gradient" else [{}]
    for (block, warps), stages, cap in product(
        [(16, 2), (16, 4), (16, 8), (32, 4), (32, 8), (64, 4), (64, 8)], (1, 2), programs
    ):
        yield {"BLOCK_Q": block, "BLOCK_K": block, "num_warps": warps, "num_stages": stages} | cap


def candidates(entry: str) -> list[Settings]:
    if entry.endswith(("/tables", "/bias")):
        return list(_distance_candidates(entry.split("/")[0]))
    if entry.startswith("attention"):
        return list(_attention_candidates(*entry.split("/")[:2]))
    strips = {"ROWS": (4, 8, 16), "COLUMNS": (256, 1024), "num_warps": (4, 8)}
    if entry in ("embeddings", "residual_norm", "rotary"):
        return _grid(elements=(1024, 2048, 4096), num_warps=(1, 2, 4))
    if entry.endswith("norm_backward"):
        return _grid(elements=(1024, 2048, 4096), programs=(264, 396, 528, 792), STAGES=(1, 3), num_warps=(2, 4))
    if entry in ("bias_activation", "gather_rows"):
        return _grid(**strips | {"ROWS": (2, 4, 8, 16)})
    if entry.startswith("gated_activation"):
        return _grid(ROWS=(8, 16, 32), COLUMNS=(64, 128), num_warps=(4, 8))
    if entry in ("bias_activation_backward", "column_sum"):
        return _grid(**strips, programs=(396, 528, 1056), STAGES=(1, 3))
    if entry == "table_gradients":
        return _grid(CHUNK=(32, 64), COLUMNS=(64, 128, 256), num_warps=(4,))
    return _grid(BLOCK=(4096, 8192, 16384, 32768), num_warps=(8, 16, 32))


def _fits(architecture: str, entry: str, settings: Settings) -> bool:
    """Also leaves the binary in Triton's cache on disk, where the timed launch finds it."""
    with patch.dict(launch.table(architecture), {entry: settings}):
        code = machine_code.entry_machine_code(architecture, entry)
    return code.spilled_bytes == 0 and code.shared_bytes <= machine_code.SHARED_MEMORY_LIMITS[architecture]


def _rank(entry: str, choices: list[Settings], device: torch.device, timer: Timer) -> Ranking:
    call, table = workload(entry, device), launch.table(launch.architecture(device))

    def seconds(settings: Settings) -> float:
        with patch.dict(table, {entry: settings}):
            return timer(call, device)

    ranking = sorted(((seconds(settings), settings) for settings in choices), key=lambda pair: pair[0])
    # The best few are close, so they meet again in turns, which cancels drift in the card's clock.
    finalists = [settings for _, settings in ranking[:_FINALISTS]]
    rounds = [[seconds(settings) for settings in finalists] for _ in range(3)]
    final = zip((sum(times) / len(times) for times in zip(*rounds, strict=True)), finalists, strict=True)
    return sorted(final, key=lambda pair: pair[0]) + ranking[_FINALISTS:]


def tune(device: torch.device, pattern: str, output: Path, timer: Timer = device_seconds) -> dict[str, Ranking]:
    """Tunes the entries that match, and writes the whole table to `output` after each."""
    architecture = launch.architecture(device)
    table = launch.table(architecture)
    entries = [entry for entry in table if re.search(pattern, entry)]
    jobs = [(architecture, entry, settings) for entry in entries for settings in candidates(entry)]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:  # Workers never touch CUDA.
        fitting = [job for job, fits in zip(jobs, pool.starmap(_fits, jobs, chunksize=1), strict=True) if fits]
    rankings = {}
    for entry in entries:
        choices = [settings for _, own, settings in fitting if own == entry]
        if not choices:
            print(f"{entry}: every candidate spills, so it stays as it is")
            continue
        rankings[entry] = _rank(entry, choices, device, timer)
        seconds, table[entry] = rankings[entry][0]
        print(f"{entry}: {seconds * 1e6:.1f} us with {table[entry]}, the best of {len(choices)}", flush=True)
        lines = (f"  {json.dumps(name)}: {json.dumps(settings)}" for name, settings in table.items())
        output.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return rankings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="tune the entries that match this regular expression")
    parser.add_argument("--rankings", type=Path, help="write every candidate's time to this JSON file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "tuning needs a CUDA card\n")
    device = torch.device("cuda", torch.cuda.current_device())
    rankings = tune(device, options.only, launch.TABLES / f"{launch.architecture(device)}.json")
    if options.rankings:
        options.rankings.write_text(json.dumps(rankings))


if __name__ == "__main__":
    main()
