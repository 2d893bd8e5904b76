"""Where the time of one packed training step goes, by kernel.

python -m benchmarks.profile_step [--model base] [--batch 32] [--length 512]
"""

import argparse
import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.comparison import Setup
from benchmarks.steps import Steps

_STEPS = 5
_GROUPS = {
    "nvjet|gemm|cutlass|cublas|splitK": "matrix products (cuBLAS)",
    "FusedOptimizer|FusedAdam": "fused AdamW",
    "multi_tensor_apply.*Copy": "casting and joining weights",
    "reduce_kernel": "second-stage sums",
    "run_stage": "sampling and packing",
    "at::|at_cuda|Mem(cpy|set)": "other torch kernels",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="base")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--ungrouped", action="store_true", help="list torch's and cuBLAS's kernels one by one")
    options = parser.parse_args()
    on_card = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_card else (torch.device("cpu"), torch.float32)
    run = Steps(Setup(device, dtype, options.model, options.batch, options.length, 1, ""), True).packed(graph=False).run
    for _ in range(3):
        run()
    with profile(activities=[ProfilerActivity.CUDA if on_card else ProfilerActivity.CPU]) as profiler:
        for _ in range(_STEPS):
            run().item()

    microseconds, launches = Counter[str](), Counter[str]()
    for event in profiler.key_averages():
        groups = (
            group for pattern, group in _GROUPS.items() if re.search(pattern, event.key) and not options.ungrouped
        )
        name = next(groups, f"`{event.key.removesuffix('_kernel')[:150]}`")
        microseconds[name] += event.self_device_time_total if on_card else event.self_cpu_time_total
        launches[name] += event.count
    print("| Kernel | Launches | ms a step | Share |\n|---|--:|--:|--:|")
    for name, own in (+microseconds).most_common():
        print(f"| {name} | {launches[name] // _STEPS} | {own / _STEPS / 1e3:.3f} | {own / microseconds.total():.1%} |")
    print(f"| all | | {microseconds.total() / _STEPS / 1e3:.3f} | |")


if __name__ == "__main__":
    main()
