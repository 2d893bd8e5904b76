"""Results as JSON, Markdown and a plot.

python -m benchmarks.report RESULTS.json [--beside-committed | --merge] [--plot FILE.png] [--only REGEX]

benchmarks/results/ has one file for each kind of processor or card.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch

from mlmfast.kernels.processor import processor_name
from mlmfast.selfcheck.check import environment

STOCK = "stock transformers"
COMMITTED = Path(__file__).parent / "results"
EMULATED_NAME = "Emulated card"
_COMMITTED_DIGITS = 4
Case = dict[str, Any]


def machine(device: torch.device) -> dict[str, Any]:
    return environment(device) | {"processor": processor_name(), "threads": torch.get_num_threads()}


def write(path: Path, facts: dict[str, Any], cases: list[Case]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps({"machine": facts, "cases": cases}) + "\n")
    path.with_suffix(".md").write_text(markdown(facts, cases))


def markdown(facts: dict[str, Any], cases: list[Case]) -> str:
    """A row's ratio is its time per token over the first row's: the median of the rounds, and their range."""
    lines = [", ".join(f"{name} {fact}" for name, fact in facts.items())]
    for case in cases:
        lines += ["", f"**{case['title']}**", ""]
        lines.append("| | ms | tokens/s | ratio (range) | peak MB | in products | of matrix rate |")
        lines.append("|---|--:|--:|--:|--:|--:|--:|")
        for name, row in case["contenders"].items():
            if "absent" in row:
                lines.append(f"| {name}: not run ({row['absent']}) | | | | | | |")
                continue
            ratio = "{median:.2f} ({least:.2f}–{most:.2f})".format(**row["ratio"])
            speed = (f"{row['median_seconds'] * 1e3:.3f}", f"{row['tokens_per_second']:,.0f}", ratio)
            peak = f"{row['peak_bytes'] / 1e6:,.0f}" if row["peak_bytes"] else ""
            shares = [f"{row[key]:.0%}" if row.get(key) else "" for key in ("products_share", "share_of_matrix_rate")]
            lines.append(f"| {' | '.join([name, *speed, peak, *shares])} |")
        if "note" in case:
            lines += ["", case["note"]]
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


def beside_committed(facts: dict[str, Any], cases: list[Case]) -> str:
    """The ratios to stock, beside those from the same kind of processor. A title has the sizes and the precision."""
    committed = _committed_cases(facts)
    lines = [f"On {_hardware(facts)}:"]
    for case in cases:
        now, then = _ratio_to_stock(case), _ratio_to_stock(committed.get(case["title"]))
        if now is not None:
            earlier = "none for this kind of processor and precision" if then is None else f"{then:.2f}x"
            lines.append(f"{case['title']}: {now:.2f}x stock; committed: {earlier}")
    return "\n".join(lines)


def merge(facts: dict[str, Any], cases: list[Case]) -> Path:
    """Adds the cases to the processor's file, in place of any with the same titles. Each takes one line."""
    if _hardware(facts) == EMULATED_NAME:
        raise SystemExit("these results are from the emulated card, where times mean nothing")
    merged = _committed_cases(facts) | {case["title"]: case for case in cases}
    lines = ",\n".join(json.dumps(_rounded(case), ensure_ascii=False) for case in merged.values())
    path = _committed_path(facts)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(facts)}, "cases": [\n{lines}\n]}}\n', encoding="utf-8")
    return path


def _hardware(facts: dict[str, Any]) -> str:
    return facts["processor"] if facts["device"] == "cpu" else facts["device"]


def _committed_path(facts: dict[str, Any]) -> Path:
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", _hardware(facts).lower()))
    return COMMITTED / f"{'-'.join(words)}.json"


def _committed_cases(facts: dict[str, Any]) -> dict[str, Case]:
    path = _committed_path(facts)
    cases = json.loads(path.read_bytes())["cases"] if path.exists() else []
    return {case["title"]: case for case in cases}


def _ratio_to_stock(case: Case | None) -> float | None:
    stock = case["contenders"].get(STOCK, {}) if case else {}
    return stock["ratio"]["median"] if "ratio" in stock else None


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.{_COMMITTED_DIGITS}g}") if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--beside-committed", action="store_true", help="print this processor's committed ratios too")
    action.add_argument("--merge", action="store_true", help="put the cases into this processor's committed file")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the titles to keep")
    options = parser.parse_args()
    results = json.loads(options.results.read_bytes())
    facts, cases = results["machine"], [case for case in results["cases"] if re.search(options.only, case["title"])]
    if options.merge:
        print(f"Merged {len(cases)} case(s) into {merge(facts, cases)}")
    elif options.beside_committed:
        print(beside_committed(facts, cases))
    else:
        print(markdown(facts, cases))
    if options.plot:
        plot(options.plot, cases)


if __name__ == "__main__":
    main()
