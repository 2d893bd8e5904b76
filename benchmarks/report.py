"""Results as JSON, Markdown and a plot.

python -m benchmarks.report RESULTS.json [--beside COMMITTED.json] [--plot FILE.png] [--only REGEX]
"""

import argparse
import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from mlmfast.tasks.check import environment

STOCK = "stock transformers"
Case = dict[str, Any]


def machine(device: torch.device) -> dict[str, Any]:
    return environment(device) | {"processor": platform.machine(), "threads": torch.get_num_threads()}


def write(path: Path, facts: dict[str, Any], cases: list[Case]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps({"machine": facts, "cases": cases}) + "\n")
    described = ", ".join(f"{name} {fact}" for name, fact in facts.items())
    path.with_suffix(".md").write_text(f"{described}\n{markdown(cases)}")


def markdown(cases: list[Case]) -> str:
    """A row's ratio is its time per token over the first row's: the median of the rounds, and their range."""
    lines = []
    for case in cases:
        lines += ["", f"**{case['title']}**", ""]
        lines += ["| | ms | tokens/s | ratio (range) | peak GB | of matrix rate |", "|---|--:|--:|--:|--:|--:|"]
        for name, row in case["contenders"].items():
            if "absent" in row:
                lines.append(f"| {name}: not run ({row['absent']}) | | | | | |")
                continue
            ratio = "{median:.2f} ({least:.2f}–{most:.2f})".format(**row["ratio"])
            peak = f"{row['peak_bytes'] / 1e9:.2f}" if row["peak_bytes"] else ""
            share = f"{row['share_of_matrix_rate']:.0%}" if "share_of_matrix_rate" in row else ""
            cells = (name, f"{row['median_seconds'] * 1e3:.3f}", f"{row['tokens_per_second']:,.0f}", ratio, peak, share)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(path: Path, cases: list[Case]) -> None:
    from matplotlib.figure import Figure

    timed = [{name: row for name, row in case["contenders"].items() if "absent" not in row} for case in cases]
    heights = [0.9 + 0.3 * len(rows) for rows in timed]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    for axes, case, rows in zip(
        figure.subplots(len(cases), squeeze=False, height_ratios=heights)[:, 0], cases, timed, strict=True
    ):
        rates = [row["tokens_per_second"] / 1e3 for row in rows.values()]
        bars = axes.barh(list(rows), rates, color=["#1f6fb5" if "mlmfast" in name else "#a6adb4" for name in rows])
        axes.bar_label(bars, [f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}" for rate in rates], padding=3)
        axes.set_title(case["title"], loc="right", fontsize=10)
        axes.set(xlabel="thousand real tokens per second", xlim=(0, 1.15 * max(rates)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def beside(cases: list[Case], committed: list[Case]) -> str:
    known = {case["title"]: case["contenders"] for case in committed}
    lines = []
    for case in cases:
        now, then = (rows.get(STOCK, {}).get("ratio") for rows in (case["contenders"], known.get(case["title"], {})))
        if now:
            lines.append(
                f"{case['title']}: {now['median']:.2f}x stock; committed: "
                + (f"{then['median']:.2f}x" if then else "none")
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--beside", type=Path, help="print the ratios to stock beside those of another run")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the titles to keep")
    options = parser.parse_args()
    cases = [own for own in json.loads(options.results.read_text())["cases"] if re.search(options.only, own["title"])]
    print(beside(cases, json.loads(options.beside.read_text())["cases"]) if options.beside else markdown(cases))
    if options.plot:
        plot(options.plot, cases)


if __name__ == "__main__":
    main()
