"""What a sentence-transformers checkpoint does to a vector after pooling. Their weights have that library's names."""

from pathlib import PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mlmfast.errors import first_line
from mlmfast.models.loading.source import Checkpoint, HubFailure

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
POOLED = "sentence_embedding"


class Unsupported(Exception):
    """Its message finishes the sentence "mlmfast cannot give its results, because ..."."""


class UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


class Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "torch.nn.Tanh",
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation_function = torch_activation(activation_function)
        self.residual: nn.Module | None = None
        if use_residual:
            self.residual = (
                nn.Identity() if in_features == out_features else nn.Linear(in_features, out_features, False)
            )

    def forward(self, vectors: Tensor) -> Tensor:
        result = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


_CLASSES = {"Normalize": UnitLength, "Dense": Dense, "LayerNorm": LayerNorm, "Dropout": nn.Identity}


def torch_activation(name: str) -> nn.Module:
    """From a saved name, such as torch.nn.modules.activation.Tanh. Nothing is imported on a checkpoint's word."""
    short = name.rpartition(".")[2]
    if not name.startswith("torch.nn.") or short not in ("Identity", *nn.modules.activation.__all__):
        raise Unsupported(f"its activation is {name}")
    try:
        return getattr(nn, short)().eval()
    except TypeError:
        raise Unsupported(f"its activation, {name}, needs arguments") from None


def vector_module(checkpoint: Checkpoint, kind: str, folder: str, output_name: str) -> nn.Module:
    if kind not in _CLASSES:
        raise Unsupported(f"it has a {kind} module")
    config = checkpoint.json(str(PurePosixPath(folder, "config.json"))) if folder else {}
    for key, name in (("module_input_name", POOLED), ("module_output_name", output_name)):
        if (config.pop(key, None) or POOLED) != name:
            raise Unsupported(f"its {kind} module sets {key}")
    try:
        with torch.device("meta"):
            module = _CLASSES[kind](**config)
        if module.state_dict():
            module.load_state_dict(_weights(checkpoint, folder), assign=True)
    except (Unsupported, HubFailure):
        raise
    except Exception as error:  # An unknown key, a damaged file and a wrong shape each fail in a class of their own.
        raise Unsupported(f"its {kind} module in {folder} does not load: {first_line(error)}") from error
    return module.float().eval().requires_grad_(False)


def _weights(checkpoint: Checkpoint, folder: str) -> Any:
    safe, pickled = (str(PurePosixPath(folder, file)) for file in WEIGHT_FILES)
    if (path := checkpoint.file(safe)) is not None:
        return load_file(path)
    if (path := checkpoint.file(pickled)) is not None:
        return torch.load(path, map_location="cpu", weights_only=True)
    raise Unsupported(f"it lacks {safe}")
