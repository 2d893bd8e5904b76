"""Preparation time and peak memory of `mlmfast train`, on a text repeated to two sizes, the second ten times the first.

    python -m benchmarks.corpus_scale TEXT [--copies N]

Each size runs in a process of its own. Linux only: memory is the process's anonymous pages, read every 20 ms, since
the mapped store's pages belong to the file cache.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from mlmfast.cli.demo_run import MODEL


def measure(text: bytes, copies: int, folder: Path) -> str:
    with (corpus := folder / "corpus.txt").open("wb") as file:
        file.writelines(text for _ in range(copies))
    (held_out := folder / "held.txt").write_text("Some text to evaluate on.")
    paths = [f"--data={corpus}", f"--eval-data={held_out}", f"--output={folder / 'out'}"]
    command = [
        sys.executable,
        "-m",
        "mlmfast",
        "train",
        f"--model={MODEL}",
        "--steps=10",
        "--precision=fp32",
        "--batch-tokens=1024",
        *paths,
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"MLMFAST_CACHE": str(folder)})
        peak, start, ready = 0, None, None
        while process.poll() is None:
            with suppress(IndexError):  # It has just ended.
                peak = max(
                    peak, int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])
                )
            start = start or (time.monotonic() if any(folder.glob("v1-*")) else None)
            ready = ready or (time.monotonic() if (folder / "out").exists() else None)
            time.sleep(0.02)
    report = (folder / "log").read_text()
    if process.returncode or start is None or ready is None:
        sys.exit(report)
    tokens = re.findall(r"Stored ([\d,]+) tokens", report)[0]
    return f"| {copies * len(text) / 1e6:.0f} | {tokens} | {ready - start:.1f} | {peak / 1e3:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--copies", type=int, default=10)
    options = parser.parse_args()
    print("| Corpus, MB | Tokens | Preparation, s | Peak memory, MB |\n|--:|--:|--:|--:|")
    for copies in (options.copies, 10 * options.copies):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(options.text.read_bytes(), copies, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
