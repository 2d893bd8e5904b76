"""The examples and commands in the README and the manual run, and their links lead somewhere."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.helpers.corpora import command
from tests.helpers.support import DEVICE, ROOT, downloading, fast_path_only, too_large_to_emulate, without

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page: re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
PAGES_WITH_EXAMPLES = [
    pytest.param(page, marks=too_large_to_emulate) if page.stem == "proteins" else page
    for page in PAGES
    if BLOCKS[page]
]


def run_line(line, capsys):
    """Lines that install, or start the suite or the benchmarks, are only checked for their targets."""
    words = shlex.split(line, comments=True)
    environment = without(os.environ, "TRITON_INTERPRET", "PYTEST_XDIST_WORKER")
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    if words[0] == "mlmfast":
        command(capsys, *words[1:])
    elif words[0] == "make":
        subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True)
    elif words[0] == "pip":  # test_project.py builds and uses the wheel.
        assert re.fullmatch(r"\.(\[all])?", words[-1]) and "\nall = " in (ROOT / "pyproject.toml").read_text()
    elif not (words[0] == "torchrun" and DEVICE.type == "cuda"):  # It would want two cards.
        subprocess.run(line, shell=True, env=environment, check=True)


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, capsys, launched):
    for name in set(
        re.findall(
            r"(?:cross-encoder|intfloat|facebook|google|google-bert|sentence-transformers)/[\w-]+", str(BLOCKS[page])
        )
    ):
        with downloading(name):
            transformers.AutoConfig.from_pretrained(name)
    shutil.copytree(ROOT / "docs/examples", tmp_path / "docs/examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)
    names = {}
    try:
        for language, code in BLOCKS[page]:
            launched.clear()
            if language == "python":
                with fast_path_only():
                    exec(code, names)
                assert launched or "assert" in code
            elif language == "py":  # a quotation
                assert any(code in source.read_text() for source in (ROOT / "mlmfast").rglob("*.py"))
            else:
                assert language == "sh"
                for line in code.splitlines():
                    run_line(line, capsys)
    finally:
        logging.getLogger("mlmfast").setLevel(logging.NOTSET)


@pytest.mark.host
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
