"""What pytest does on the emulator. tests/conftest.py loads this there."""

import pytest

from tests.emulator import card


def pytest_addoption(parser):
    parser.addoption("--fail-skips", action="store_true", help="count a test that skips as one that fails")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("not_emulated"):
        pytest.skip(f"not on the emulator: {marker.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-skips"):
        *_, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"this test may not skip here. {reason}"
    return report


@pytest.fixture(autouse=True)
def no_fault_on_the_card():
    """A fault raises where it happens, but the code under test, or `pytest.raises`, could swallow that."""
    card.faults.clear()
    yield
    assert not card.faults
