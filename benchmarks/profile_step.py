"""Where the time of one packed training step goes, by kernel.

python -m benchmarks.profile_step [--model base] [--batch N] [--length N] [--dtype DTYPE] [--half-empty] [--ungrouped]
"""

import argparse
import re
import time
from collections import Counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.comparison import Setup, usual_shape
from benchmarks.footprint import PRODUCTS
from benchmarks.steps import Steps
from mlmfast.devices import resolve_device, training_dtype
from mlmfast.kernels.processor import processor_name
from mlmfast.settings import Precision

_CARD_GROUPS = {
    "nvjet|gemm|cutlass|cublas|splitK": "matrix products (cuBLAS)",
    "FusedOptimizer|FusedAdam": "fused AdamW",
    "multi_tensor_apply.*Copy": "casting and joining weights",
    "reduce_kernel": "second-stage sums",
    "run_stage": "sampling and packing",
    "at::|at_cuda|Mem(cpy|set)": "other torch kernels",
}
# Ours, named mlmfast::cpu::<kernel>, are in no group but for the product, so each has its own row.
_CPU_GROUPS = {
    PRODUCTS: "matrix products",
    "^aten::(copy_|_to_copy|clone|cat|_foreach_copy_)$": "copies and casts",
    "^aten::(fill_|zero_|_foreach_zero_)$": "fills",
    "^aten::_fused_adam|^Optimizer": "the optimiser",
    "^aten::": "other torch ops",
    "^(?!mlmfast::cpu::)": "autograd and the Python under it",
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="base")
    parser.add_argument("--batch", type=int, help="default: 32 on a card, else 8")
    parser.add_argument("--length", type=int, help="default: 512 on a card, else 128")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: as --precision auto trains")
    parser.add_argument("--half-empty", action="store_true", help="default: a full batch")
    parser.add_argument("--steps", type=int, help="how many to profile; default: 5 on a card, else 2")
    parser.add_argument("--ungrouped", action="store_true", help="list torch's and cuBLAS's kernels one by one")
    return parser.parse_args()


def _row_name(event: Any, groups: dict[str, str]) -> str:
    matches = (group for pattern, group in groups.items() if re.search(pattern, event.key))
    return next(matches, f"`{event.key.removesuffix('_kernel')[:150]}`")


def main() -> None:
    options, device = _options(), resolve_device("auto")
    on_card = device.type == "cuda"
    dtype = getattr(torch, options.dtype) if options.dtype else training_dtype(Precision.AUTO, device)
    batch, length = usual_shape(device)
    setup = Setup(device, dtype, options.model, options.batch or batch, options.length or length, 1, "")
    steps = Steps(setup, full=not options.half_empty)
    run, count = steps.packed(graph=False).run, options.steps or (5 if on_card else 2)
    for _ in range(3 if on_card else 2):
        run()
    with profile(activities=[ProfilerActivity.CUDA if on_card else ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        for _ in range(count):
            run().item()
        wall_microseconds = (time.perf_counter() - start) * 1e6

    groups = {} if options.ungrouped else _CARD_GROUPS if on_card else _CPU_GROUPS
    microseconds, calls = Counter[str](), Counter[str]()
    for event in profiler.key_averages():
        name = _row_name(event, groups)
        microseconds[name] += event.self_device_time_total if on_card else event.self_cpu_time_total
        calls[name] += event.count
    if not on_card:
        microseconds["outside any op"] = wall_microseconds - microseconds.total()
    print(f"{steps.title}, on {torch.cuda.get_device_name(device) if on_card else processor_name()}\n")
    print(f"| Kernel | {'Launches' if on_card else 'Calls'} | ms a step | Share |\n|---|--:|--:|--:|")
    for name, spent in (+microseconds).most_common():
        print(f"| {name} | {calls[name] // count} | {spent / count / 1e3:.3f} | {spent / microseconds.total():.1%} |")
    print(f"| all | | {microseconds.total() / count / 1e3:.3f} | |")


if __name__ == "__main__":
    main()
