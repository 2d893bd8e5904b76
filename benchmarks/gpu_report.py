"""Everything that needs a card, with the packages that are already installed and no network.

    python -m benchmarks.gpu_report [--output FOLDER] [STAGE ...]

Each stage writes a log and its results to the folder, stops after 8 minutes, and lets the next one run whatever
happened. Without a card, the stages are rehearsed on the emulated one, at small sizes.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from tests.emulator import EMULATED_CARD
from tests.emulator import environment as emulator

ROOT = Path(__file__).parent.parent
STAGES = ("build", "tests", "sanitizer", "step", "peers", "large", "families", "tasks", "ops", "profile", "tune")
STAGE_SECONDS = 470
Command = list[str]


def commands(stage: str, output: Path, emulated: bool) -> list[Command]:
    """The commands of one stage, which run at the same time. On the emulator, the benchmarks shrink themselves."""
    python, cores = sys.executable, len(os.sched_getaffinity(0))

    def bench(*arguments: str) -> list[Command]:
        return [[python, "-m", "pytest", "-q", *arguments, f"--report={output / stage}", "--benchmark-quiet"]]

    match stage:
        case "build":
            return [[python, "setup.py", "build_ext", "--inplace"]]
        case "tests":
            workers = ["-n", str(min(cores, 14)), "--dist=worksteal"]
            chosen = ["-m", "not host", *(["tests/training/test_step.py"] if emulated else [])]
            return [[python, "-m", "pytest", "-q", "--tb=short", "--durations=10", *workers, *chosen]]
        case "sanitizer":
            sanitizer, steps = shutil.which("compute-sanitizer"), [python, "-m", "benchmarks.sanitized"]
            if emulated or sanitizer is None:  # The emulator has checks of its own.
                return [steps]
            tools = ("memcheck", "racecheck", "synccheck")
            return [[sanitizer, f"--tool={tool}", "--error-exitcode=1", *steps] for tool in tools]
        case "step":
            chosen = "not forward_and_backward and not family and not deberta"
            host_time = "benchmarks/test_host_time.py::test_host_time_on_a_card"
            return bench("benchmarks/test_step.py", host_time, "--peers=transformers", "-k", chosen)
        case "peers":
            return bench("benchmarks/test_step.py::test_whole_step")
        case "large":
            return bench("benchmarks/test_step.py::test_whole_step", "--model=large", "--peers=transformers")
        case "families":
            chosen = [f"benchmarks/test_step.py::test_{name}" for name in ("each_family", "deberta_on_long_texts")]
            return bench(*chosen, "benchmarks/test_trainer.py", "benchmarks/test_padding.py")
        case "tasks":
            files = (f"benchmarks/test_{name}.py" for name in ("train", "finetune", "inference"))
            return bench(*files, "-k", "not base and not int8", f"--rounds={1 if emulated else 3}")
        case "ops":
            return bench(*(f"benchmarks/test_{name}.py" for name in ("attention", "rowwise", "loss", "sampler")))
        case "profile":
            return [[python, "-m", "benchmarks.profile_step"]]
    rehearsed = ["--only=table_gradients", f"--output={output / 'table.json'}"] if emulated else []
    return [[python, "-m", "benchmarks.tune", f"--rankings={output / 'tune.json'}", *rehearsed]]


def _environment(stage: str, emulated: bool) -> dict[str, str]:
    variables = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if stage != "tests":  # Or stock models would try to download kernels.
        variables["USE_HUB_KERNELS"] = "0"
    if stage == "sanitizer":  # Every tensor is then an allocation of its own, whose bounds the sanitizer knows.
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if not emulated or stage == "build":
        return os.environ | variables
    emulator.build()
    return emulator.variables(EMULATED_CARD or "sm_90", caching_allocator=True) | variables


def run_stage(stage: str, output: Path, emulated: bool) -> str:
    environment = _environment(stage, emulated)
    deadline = time.monotonic() + STAGE_SECONDS
    with (output / f"{stage}.log").open("w") as log:
        options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log, "process_group": 0}
        processes = [subprocess.Popen(command, **options) for command in commands(stage, output, emulated)]
        try:
            codes = [process.wait(deadline - time.monotonic()) for process in processes]
        except subprocess.TimeoutExpired:
            return "failed: out of time"
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if any(codes):
        return "failed"
    if emulated:
        return "rehearsed on the emulated card"
    if stage == "sanitizer" and len(codes) == 1:
        return "failed: compute-sanitizer is not on PATH"
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; default: all but tune")
    parser.add_argument("--output", type=Path, default=Path("reports/gpu"))
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(unknown)}")
    output, emulated = options.output.resolve(), EMULATED_CARD is not None or not torch.cuda.is_available()
    output.mkdir(parents=True, exist_ok=True)
    stages = options.stages or list(STAGES[:-1])
    if "build" not in stages and not list(ROOT.glob(f"mlmfast/kernels/_native.cpython-3{sys.version_info.minor}*")):
        stages.insert(0, "build")
    path = output / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else {}
    for stage in stages:
        start = time.monotonic()
        summary[stage] = {"result": run_stage(stage, output, emulated), "seconds": round(time.monotonic() - start)}
        path.write_text(json.dumps(summary, indent=2) + "\n")
        print("{}: {result} ({seconds} s); see {}".format(stage, output / f"{stage}.log", **summary[stage]), flush=True)
    sys.exit(any(summary[stage]["result"].startswith("failed") for stage in stages))


if __name__ == "__main__":
    main()
