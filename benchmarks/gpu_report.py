"""Everything that needs a card, with the packages that are already installed and no network.

    python -m benchmarks.gpu_report [--output FOLDER] [STAGE ...]

Each stage writes a log and its results to the folder, stops after 8 minutes, and lets the next one run whatever
happened. Without a card, the stages are rehearsed at small sizes.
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

ROOT = Path(__file__).parent.parent
STAGES = ("build", "tests", "sanitizer", "step", "peers", "large", "families", "tasks", "ops", "profile", "tune")
STAGE_SECONDS = 470
Command = list[str]


def commands(stage: str, output: Path, on_card: bool) -> list[Command]:
    """The commands of one stage, which run at the same time. No commands means that it cannot run here."""
    python, cores = sys.executable, len(os.sched_getaffinity(0))
    small = [] if on_card else ["--model=tiny", "--batch=2", "--length=128"]

    def bench(*arguments: str) -> list[Command]:
        report = [f"--report={output / stage}", "--benchmark-quiet", *([] if on_card else ["--rounds=2"])]
        return [[python, "-m", "pytest", "-q", *arguments, *report, *small]]

    match stage:
        case "build":
            return [[python, "setup.py", "build_ext", "--inplace"]]
        case "tests":
            chosen = (
                ["-m", "not host", "-n", str(min(cores, 14)), "--dist=worksteal"] if on_card else ["-k", "test_step"]
            )
            return [[python, "-m", "pytest", "-q", "--tb=short", "--durations=10", *chosen]]
        case "sanitizer":
            sanitizer = shutil.which("compute-sanitizer")
            options = ["--error-exitcode=1", python, "-m", "benchmarks.sanitized"]
            tools = ("memcheck", "racecheck", "synccheck")
            return (
                [[sanitizer, f"--tool={tool}", *options] for tool in tools] if sanitizer and on_card else [options[1:]]
            )
        case "step":
            return bench(
                "benchmarks/test_step.py",
                "--peers=transformers",
                "-k",
                "not forward_and_backward and not family and not deberta",
            )
        case "peers":
            return bench("benchmarks/test_step.py::test_whole_step")
        case "large":
            return bench("benchmarks/test_step.py::test_whole_step", "--model=large", "--peers=transformers")
        case "families":
            chosen = [f"benchmarks/test_step.py::test_{name}" for name in ("each_family", "deberta_on_long_texts")]
            return bench(*chosen, "benchmarks/test_trainer.py", *([] if on_card else ["-k", "distilbert or trainer"]))
        case "tasks":
            return bench(
                "benchmarks/test_train.py",
                *(
                    [
                        "benchmarks/test_finetune.py",
                        "benchmarks/test_inference.py",
                        "-k",
                        "not base and not int8",
                        "--rounds=3",
                    ]
                    if on_card
                    else []
                ),
            )
        case "ops":
            files = (f"benchmarks/test_{name}.py" for name in ("attention", "rowwise", "loss", "sampler"))
            return bench(*files, *([] if on_card else ["-k", "not 250002"]))
        case "profile":
            return [[python, "-m", "benchmarks.profile_step", *small]]
    return [[python, "-m", "benchmarks.tune", f"--rankings={output / 'tune.json'}"]] if on_card else []


def run_stage(stage: str, output: Path, on_card: bool) -> str:
    # Without torch's caching allocator, every tensor is an allocation of its own whose bounds the sanitizer knows.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if stage == "sanitizer" else {}
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | variables
    deadline = time.monotonic() + STAGE_SECONDS
    with (output / f"{stage}.log").open("w") as log:
        options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log, "process_group": 0}
        processes = [subprocess.Popen(command, **options) for command in commands(stage, output, on_card)]
        try:
            codes = [process.wait(deadline - time.monotonic()) for process in processes]
        except subprocess.TimeoutExpired:
            return "failed: out of time"
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if not codes:
        return "skipped: needs a card"
    if any(codes):
        return "failed"
    if stage == "sanitizer" and on_card and len(codes) == 1:
        return "failed: compute-sanitizer is not on PATH"
    return "passed" if on_card else "rehearsed without a card"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; default: all but tune")
    parser.add_argument("--output", type=Path, default=Path("reports/gpu"))
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(unknown)}")
    output, on_card = options.output.resolve(), torch.cuda.is_available()
    output.mkdir(parents=True, exist_ok=True)
    stages = options.stages or list(STAGES[:-1])
    if "build" not in stages and not list(ROOT.glob(f"mlmfast/kernels/_native.cpython-3{sys.version_info.minor}*")):
        stages.insert(0, "build")
    path = output / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else {}
    for stage in stages:
        start = time.monotonic()
        summary[stage] = {"result": run_stage(stage, output, on_card), "seconds": round(time.monotonic() - start)}
        path.write_text(json.dumps(summary, indent=2) + "\n")
        print("{}: {result} ({seconds} s); see {}".format(stage, output / f"{stage}.log", **summary[stage]), flush=True)
    sys.exit(any(summary[stage]["result"].startswith("failed") for stage in stages))


if __name__ == "__main__":
    main()
