"""From `--device` and `--precision` to a device, a dtype and an autocast region."""

import torch

from mlmfast.errors import UsageError, first_line
from mlmfast.kernels.native import is_ampere_or_newer
from mlmfast.kernels.processor import has_bf16_products
from mlmfast.settings import Precision

_DTYPES = {
    Precision.FP32: torch.float32,
    Precision.BF16: torch.bfloat16,
    Precision.FP16: torch.float16,
    Precision.INT8: torch.int8,
}


def best_device() -> str:
    """In sentence-transformers' order."""
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "xpu" if torch.xpu.is_available() else "cpu"


def inference_device(name: str | torch.device, in_int8: bool) -> str | torch.device:
    """int8 runs only on a CPU, so there `auto` has no choice."""
    return "cpu" if name == "auto" and in_int8 else name


def resolve_device(name: str | torch.device, index: int = 0) -> torch.device:
    """`index` picks the card where the name does not."""
    if name == "auto":
        name = best_device()
    try:
        return torch.zeros(1, device=f"{name}:{index}" if name in ("cuda", "xpu") else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"--device {name} cannot be used: {first_line(error)}") from error


def is_recent_card(device: torch.device) -> bool:
    """An NVIDIA card from sm_80 on. It multiplies in bf16 whichever backend runs on it."""
    return device.type == "cuda" and is_ampere_or_newer(device)


def dtype_of(precision: Precision, device: torch.device) -> torch.dtype:
    """Here `auto` is the choice for inference, which keeps a CPU in fp32."""
    if precision is Precision.AUTO:
        return torch.bfloat16 if is_recent_card(device) else torch.float32
    return _DTYPES[precision]


def multiplies_in_bf16(device: torch.device) -> bool:
    return has_bf16_products() if device.type == "cpu" else is_recent_card(device)


def training_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    precision.check_trainable()
    if precision is Precision.AUTO:
        return torch.bfloat16 if multiplies_in_bf16(device) else torch.float32
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Without the cache of cast weights, which a CUDA graph must not capture. Around int8 layers, all is fp32."""
    enabled = dtype not in (torch.float32, torch.int8)
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


def seed_generators(device: torch.device, seed: int) -> None:
    """The host's too, from which the torch backend draws its dropout's seed on any device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def inference_tokens(device: torch.device) -> int:
    """A batch that fills a card, or whose activations stay near a CPU's caches."""
    return 2048 if device.type == "cpu" else 32_768
