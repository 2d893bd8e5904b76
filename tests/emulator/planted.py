"""Tests the checks: it damages real kernels' PTX, one statement at a time, and says which faults were flagged.

    python -m tests.emulator python -m tests.emulator.planted [KERNEL_REGEX]

A barrier that nothing needs is no fault when it is deleted. So each that goes unflagged is printed with the evidence:
whether it ever ran, and whether the results stay the same, bit for bit, with blocks and warps in either order.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

import mlmfast
from mlmfast.selfcheck.proofs import Prover
from tests.emulator import card, ptx
from tests.emulator.kernel import Kernel

# It gives each result's share of its tolerance, which also serves to tell two runs' results apart.
Trial = Callable[[], dict[str, float]]


# A pattern for the text that each kind of fault deletes.
DAMAGES = {
    "barrier": r"bar\.sync\s+0;",
    "warp's barrier": r"bar\.warp\.sync\s+\S+;",
    "wait for copies": r"cp\.async\.wait_group\s+\d+;",
    "wait for products": r"wgmma\.wait_group[\w.]*\s+\d+;",
    "proxy fence": r"fence\.proxy\.async[\w.:]*;",
    "load's mask": r"@%p\d+ (?=ld\.global)",
    "store's mask": r"@%p\d+ (?=st\.global)",
    "store": r"(@%p\d+ )?st\.global[^;]*;",
}


def proof(kernel: str, *args: object, **options: object) -> Trial:
    return lambda: getattr(Prover("cuda", torch.bfloat16), kernel)(*args, **options)


def sampling() -> dict[str, float]:
    """A sequence that takes several rounds of a block's threads, and a long tail. One that takes a single round needs
    a barrier that, in the first, a later round's would stand in for.
    """
    ids = torch.randint(5, 1000, (1, 2700), generator=torch.Generator().manual_seed(0))
    arrays = {"word_ids": torch.arange(2700)[None] // 2, "cu_seqlens": torch.tensor([0, 700, 900])}
    differences = {}
    for strategy in ("token", "word", "span"):
        sampler = mlmfast.MaskSampler(1000, 1, [0], strategy=strategy, rate=0.5)
        on_host = sampler(ids, step=0, **arrays)
        on_card = sampler(ids.cuda(), step=0, **{name: array.cuda() for name, array in arrays.items()})
        are_equal = on_card.labels.cpu().equal(on_host.labels) and on_card.input_ids.cpu().equal(on_host.input_ids)
        differences[strategy] = 0.0 if are_equal else torch.inf
    return differences


_ATTENTION = proof("attention", [330, 3], heads=1, rate=0.1)
_DISTANCES = proof("attention", [130, 3], heads=1, terms=["keys", "queries"], rate=0.1)
TRIALS: dict[str, Trial] = {
    "attention_forward_kernel": _ATTENTION,
    "attention_query_gradient_kernel": _ATTENTION,
    "attention_key_gradient_kernel": _ATTENTION,
    "attention_distance_gradient_kernel": _DISTANCES,
    "cross_entropy_kernel": proof("cross_entropy", 4, 16, 30522),
    "residual_norm_kernel": proof("residual_norm", 33, 768),
    "Sample": sampling,
}


def kernel_of(name: str, trial: Trial) -> Kernel:
    """Runs the trial undamaged, and gives the kernel of that name that it launched."""
    with patch.object(Kernel, "run", autospec=True, side_effect=Kernel.run) as run:
        assert max(trial().values()) <= 1
    return next(call.args[0] for call in run.call_args_list if name in call.args[0].name)


def places(kernel: Kernel, damage: str) -> list[re.Match[str]]:
    start = kernel.text.index(f".entry {kernel.name}")
    end = kernel.text.find(".entry ", start + 1)
    return list(re.compile(damage).finditer(kernel.text, start, len(kernel.text) if end < 0 else end))


@contextmanager
def damaged(kernel: Kernel, chosen: list[re.Match[str]]) -> Iterator[None]:
    text = kernel.text
    for place in reversed(chosen):
        text = text[: place.start()] + text[place.end() :]
    changed = Kernel(text, kernel.name)
    with patch.dict(card.kernels, {address: changed for address, own in card.kernels.items() if own is kernel}):
        yield


def flag_of(trial: Trial) -> str | None:
    """What shows that something is wrong, if anything does."""
    try:
        is_right = all(share <= 1 for share in trial().values())
    except RuntimeError:
        return card.faults.pop().partition(" in ")[0]
    return None if is_right else "a wrong result"


def _evidence(kernel: Kernel, place: re.Match[str], trial: Trial, expected: dict[str, float]) -> str:
    line = 1 + kernel.text.count("\n", 0, place.start())
    if line not in kernel.lines_reached():
        verdict = "never ran"
    else:
        with patch.object(card, "runs_backwards", True):
            backwards = trial()
        verdict = "same results" if trial() == backwards == expected else "OTHER RESULTS"
    return f"{verdict}: {ptx.source_of(kernel.text, line)}"


def main() -> None:
    planted, flagged = Counter(), Counter()
    for name, trial in TRIALS.items():
        if not re.search(sys.argv[1] if sys.argv[1:] else "", name):
            continue
        kernel, expected = kernel_of(name, trial), trial()
        for kind, damage in DAMAGES.items():
            for place in places(kernel, damage):
                with damaged(kernel, [place]):
                    planted[kind] += 1
                    if flag_of(trial):
                        flagged[kind] += 1
                    else:
                        print(f"{name}, {kind}, {_evidence(kernel, place, trial, expected)}", flush=True)
    for kind, count in planted.items():
        print(f"{kind}: {flagged[kind]} flagged of {count}")


if __name__ == "__main__":
    main()
