"""Searches launch settings on a card, and rewrites that card's table in mlmfast/kernels/triton_backend/tables.

    python -m benchmarks.tune [--only REGEX] [--rankings FILE] [--output FILE]

Candidates are compiled first, on all cores. One that spills or exceeds the card's shared memory is never timed. The
fastest that passes the emulator's sweep for races and stray accesses is written, and no other.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import machine_code
from benchmarks.rehearsal import IS_REHEARSAL, sized
from benchmarks.timing import device_seconds
from benchmarks.workloads import Workload, workload
from mlmfast.kernels.triton_backend import launch
from mlmfast.kernels.triton_backend.launch import Settings
from tests.emulator import environment as emulator

Timer = Callable[[Workload, torch.device], float]
Ranking = list[tuple[float, Settings]]
Sweep = Callable[[str, str, Settings], bool]
_FINALISTS = 4
_CORES = len(os.sched_getaffinity(0))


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
    call, table = workload(entry, device, sized(16384, 32)), launch.table(launch.architecture(device))

    def seconds(settings: Settings) -> float:
        with patch.dict(table, {entry: settings}):
            return timer(call, device)

    ranking = sorted(((seconds(settings), settings) for settings in choices), key=lambda pair: pair[0])
    # The best few are close, so they meet again in turns, which cancels drift in the card's clock.
    finalists = [settings for _, settings in ranking[:_FINALISTS]]
    rounds = [[seconds(settings) for settings in finalists] for _ in range(3)]
    final = zip((sum(times) / len(times) for times in zip(*rounds, strict=True)), finalists, strict=True)
    return sorted(final, key=lambda pair: pair[0]) + ranking[_FINALISTS:]


def passes_the_sweep(architecture: str, entry: str, settings: Settings) -> bool:
    """In a process of its own, whose card is the emulated one. A sweep that cannot run has not been passed."""
    sweep = ["-m", "tests.emulator.sweep", f"--entries={entry}", f"--settings={json.dumps(settings)}"]
    variables = emulator.variables(architecture) | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *sweep], env=variables, capture_output=True, text=True)
    if result.returncode:
        findings = [line for line in result.stdout.splitlines() if not line.endswith(": clean")]
        print(f"{entry}: {settings} fails the sweep. {findings[0] if findings else result.stderr}", flush=True)
    return result.returncode == 0


def _fitting_candidates(architecture: str, entries: list[str]) -> dict[str, list[Settings]]:
    jobs = [(architecture, entry, settings) for entry in entries for settings in candidates(entry)]
    with multiprocessing.get_context("fork").Pool(_CORES) as pool:  # Workers never touch CUDA.
        fitting = [job for job, fits in zip(jobs, pool.starmap(_fits, jobs, chunksize=1), strict=True) if fits]
    return {entry: [settings for _, own, settings in fitting if own == entry] for entry in entries}


def _write(table: dict[str, Settings], output: Path) -> None:
    lines = (f"  {json.dumps(name)}: {json.dumps(settings)}" for name, settings in table.items())
    output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def tune(
    device: torch.device, pattern: str, output: Path, timer: Timer = device_seconds, sweep: Sweep = passes_the_sweep
) -> dict[str, Ranking]:
    """Tunes the entries that match, and writes the whole table to `output` after each that passes the sweep."""
    architecture = launch.architecture(device)
    table, writing = dict(launch.table(architecture)), threading.Lock()

    def adopt_the_fastest_that_is_clean(entry: str, ranking: Ranking) -> None:
        for seconds, settings in ranking:
            if sweep(architecture, entry, settings):
                print(f"{entry}: {seconds * 1e6:.1f} us with {settings}, of {len(ranking)} candidates", flush=True)
                with writing:
                    table[entry] = settings
                    _write(table, output)
                return
        print(f"{entry}: no candidate both fits the card and passes the sweep, so it stays as it is", flush=True)

    choices = _fitting_candidates(architecture, [entry for entry in table if re.search(pattern, entry)])
    rankings, adoptions = {}, []
    with ThreadPoolExecutor(max(1, _CORES - 2)) as sweepers:  # They work while the card times the next entry.
        for entry in choices:
            rankings[entry] = _rank(entry, choices[entry], device, timer)
            adoptions.append(sweepers.submit(adopt_the_fastest_that_is_clean, entry, rankings[entry]))
    for adoption in adoptions:
        adoption.result()
    return rankings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="tune the entries that match this regular expression")
    parser.add_argument("--rankings", type=Path, help="write every candidate's time to this JSON file")
    parser.add_argument("--output", type=Path, help="write the table here, in place of the package's")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "tuning needs a CUDA card\n")
    if IS_REHEARSAL and options.output is None:
        parser.exit(2, "times mean nothing on the emulated card, so its table needs an --output of its own\n")
    emulator.build()
    device = torch.device("cuda", torch.cuda.current_device())
    rankings = tune(device, options.only, options.output or launch.TABLES / f"{launch.architecture(device)}.json")
    if options.rankings:
        options.rankings.write_text(json.dumps(rankings))


if __name__ == "__main__":
    main()
