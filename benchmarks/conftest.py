"""The benchmarks' options and their report."""

import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import report
from benchmarks.comparison import Setup, usual_shape
from benchmarks.rehearsal import sized
from mlmfast.cli.demo_run import paragraphs
from mlmfast.devices import resolve_device, training_dtype
from mlmfast.settings import Precision

_cases: list[dict[str, Any]] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mlmfast benchmarks")
    group.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    group.addoption("--dtype", choices=["float32", "bfloat16"], help="of both sides; default: as --precision auto")
    group.addoption(
        "--model", default="base", help="BERT's tiny, base or large; a family; or a config's name or folder"
    )
    group.addoption("--batch", type=int, help="default: 32 on a card, else 8")
    group.addoption("--length", type=int, help="default: 512 on a card, else 128")
    group.addoption("--rounds", type=int, default=sized(7, 1))
    group.addoption("--peers", default="", help="run only the peers that match this regular expression")
    group.addoption("--labelled", type=Path, help="a table of texts and labels; default: sentences of Python's help")
    group.addoption("--scored", type=Path, help="a table of scored pairs; default: sentences of Python's help")
    group.addoption("--paragraphs", type=Path, help="a text file with one on each line; default: Python's help")
    group.addoption("--report", type=Path, default=Path("reports/benchmarks"), help="path of the .json, .md and .png")
    group.addoption("--fail-under", type=float, help="fail if a step is less than this many times as fast as stock's")


def pytest_configure(config: pytest.Config) -> None:
    """Or stock's code could be timed under mlmfast's name."""
    config.addinivalue_line("filterwarnings", "error:mlmfast. running transformers")


@pytest.fixture
def setup(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[Setup]:
    option, device = request.config.option, resolve_device(request.config.option.device)
    dtype = getattr(torch, option.dtype) if option.dtype else training_dtype(Precision.AUTO, device)
    batch, length = usual_shape(device)
    sizes = (option.batch or batch, option.length or length, option.rounds)
    torch.manual_seed(0)
    yield Setup(device, dtype, option.model, *sizes, option.peers)
    if benchmark.extra_info:
        _cases.append(benchmark.extra_info)
        report.write(option.report, report.machine(device), _cases)  # After each case, in case time runs out.
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def pytest_sessionfinish(session: pytest.Session) -> None:
    if _cases:
        report.plot(session.config.option.report.with_suffix(".png"), _cases)
    if _too_slow(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _too_slow(config: pytest.Config) -> list[str]:
    limit = config.option.fail_under
    ratios = {case["title"]: case["contenders"].get(report.STOCK, {}).get("ratio") for case in _cases}
    return [title for title, ratio in ratios.items() if limit and ratio and ratio["median"] < limit]


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _cases:
        facts = report.machine(resolve_device(config.option.device))
        terminalreporter.write_line(report.markdown(facts, _cases))
    for title in _too_slow(config):
        terminalreporter.write_line(f"FAILED --fail-under {config.option.fail_under}: {title}", red=True)


@pytest.fixture
def labelled_file(request: pytest.FixtureRequest, tmp_path: Path) -> Path:
    """The default's labels say whether a sentence has a comma."""
    if request.config.option.labelled is not None:
        return request.config.option.labelled
    texts = [own for paragraph in paragraphs() for own in paragraph.split(". ")]
    (tmp_path / "help.jsonl").write_text(
        "".join(f"{json.dumps({'text': own, 'label': ',' in own})}\n" for own in texts)
    )
    return tmp_path / "help.jsonl"
