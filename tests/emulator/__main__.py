"""Runs a command with an emulated CUDA card, which is built first if it has changed.

    python -m tests.emulator pytest tests/training/test_step.py
    python -m tests.emulator --card sm_80 mlmfast check

There is one card, or as many as CUDA_VISIBLE_DEVICES lists.
"""

import argparse
import os

from tests.emulator import environment

CARDS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", default="sm_90", choices=CARDS)
    parser.add_argument(
        "--caching-allocator",
        action="store_true",
        help="use torch's allocator throughout: it counts memory, but hides a stray access inside its blocks",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    environment.build()
    if options.command:
        variables = environment.variables(options.card, options.caching_allocator)
        os.execvpe(options.command[0], options.command, variables)


if __name__ == "__main__":
    main()
