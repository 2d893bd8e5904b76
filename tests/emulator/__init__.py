"""A CUDA card in software, on which the code that only a card reaches is tested. docs/emulator.md describes it."""

import os

# Such as "sm_90" in a process that runs on the emulator, and None in any other.
EMULATED_CARD = os.environ.get("MLMFAST_EMULATED_CARD")
