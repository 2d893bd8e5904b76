"""The options and output streams that commands share. Results go to stdout, and everything else to stderr."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

if TYPE_CHECKING:
    import torch

results = Console(highlight=False, markup=False, soft_wrap=True)
messages = Console(highlight=False, markup=False, soft_wrap=True, stderr=True)


class UsageError(Exception):
    """A user's mistake: it gets one line and no traceback."""


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"

    def dtype(self, device: "torch.device") -> "torch.dtype":
        import torch

        if self is Precision.AUTO:
            ampere = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
            return torch.bfloat16 if ampere else torch.float32
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[self]


DeviceOption = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 and so on; auto takes a GPU if there is one.")]
PrecisionOption = Annotated[
    Precision, typer.Option(help="Of the arithmetic; auto is bf16 on a GPU and fp32 elsewhere.")
]
MaxLengthOption = Annotated[int, typer.Option(help="Longer texts are cut to this many tokens.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]


def resolve_device(name: str) -> "torch.device":
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
