"""`mlmfast check`."""

import json
import math
import os

import typer

from mlmfast.cli.display import messages, results
from mlmfast.cli.options import DeviceOption, JsonOption
from mlmfast.errors import UsageError
from mlmfast.settings import Precision


def check(device: DeviceOption = "auto", as_json: JsonOption = False) -> None:
    """Prove each kernel against the reference on this machine. Without a GPU, an interpreter runs Triton's."""
    from mlmfast.devices import dtype_of, is_recent_card, resolve_device

    target = resolve_device(device)
    interpreted = not is_recent_card(target)
    if interpreted:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    from mlmfast.ops.triton_support import triton_obstacle
    from mlmfast.selfcheck.check import environment, verdicts

    try:
        facts = environment(target)
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from error
    if obstacle := triton_obstacle(target):
        facts["Triton kernels"] = f"not checked, because {obstacle}"
    else:
        facts["Triton kernels"] = "interpreted" if interpreted else "compiled"
    console = messages if as_json else results
    for name, fact in facts.items():
        console.print(f"{name:15} {fact}")
    console.print(f"\n{'kernel':24} {'backend':8} {'precision':10} {'result':7} share of the tolerance used")
    found = []
    for verdict in verdicts(
        target, {str(own): dtype_of(own, target) for own in (Precision.FP32, Precision.BF16, Precision.FP16)}
    ):
        found.append(verdict)
        result = "ok" if verdict.passed else "FAILED"
        case = f"{verdict.kernel:24} {verdict.backend:8} {verdict.precision:10}"
        line = f"{case} {result:7} {verdict.share:.2f}  {verdict.detail}"
        console.print(line.rstrip(), style=None if verdict.passed else "red")
    passed = sum(verdict.passed for verdict in found)
    console.print(f"\n{passed} of {len(found)} checks passed")
    if as_json:
        checks = [
            own._asdict() | {"passed": own.passed, "share": own.share if math.isfinite(own.share) else None}
            for own in found
        ]
        results.print(json.dumps({"environment": facts, "checks": checks}))
    raise typer.Exit(int(passed < len(found)))
