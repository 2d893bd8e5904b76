"""Judging transformers' own code by what it computes.

A tiny model of the caller's class and switches runs through stock's path and the packed one, in float64 on the host.
The answer is kept for as long as the process runs that code. Patches are not judged here: recognition.py finds them.
"""

import copy
import threading
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlmfast.models.compat import recognition
from mlmfast.models.compat.arguments import Arguments
from mlmfast.models.compat.tiny_config import VOCAB_SIZE, tiny_config
from mlmfast.models.compat.untraced import untraced
from mlmfast.models.engine.blocks import Disentangled
from mlmfast.models.engine.family import HeadKind, Stock, family_of

# The first text passes every window and exact bucket of the tiny config. The second's padding stays within a window.
_LENGTHS = (24, 21)
# Stock keeps a few values in fp32, which moves results by 1e-7. GELU's two formulas differ by 1e-4.
_TOLERANCE = 1e-5
_SHARE_OF_ALL_GRADIENTS = 0.01  # Some gradients are zero but for rounding, so each may err by a part of them all.


class _Trial(NamedTuple):
    stock_class: type
    config: str  # spelled out
    with_gradients: bool
    code: int  # `recognition.generation`


_tiny_configs: WeakKeyDictionary[Stock, tuple[Any, str]] = WeakKeyDictionary()
_answers: dict[_Trial, str | None] = {}


@untraced
def probe_obstacle(model: Stock, with_gradients: bool) -> str | None:
    """Why the packed path cannot stand in for the installed transformers in this model, if it cannot."""
    if model not in _tiny_configs:
        config = tiny_config(model.config)
        _tiny_configs[model] = config, repr(sorted(vars(config).items()))
    config, spelled = _tiny_configs[model]
    trial = _Trial(model._known_class, spelled, with_gradients, recognition.generation())
    if trial not in _answers:
        _answers[trial] = _on_a_fresh_thread(lambda: _difference(model, copy.copy(config), with_gradients))
    if _answers[trial] is None:
        return None
    return f"transformers {metadata.version('transformers')} does not compute what mlmfast does: {_answers[trial]}"


def _on_a_fresh_thread(find: Callable[[], str | None]) -> str | None:
    """There the caller's autocast, inference mode, default device, checkpointing and profiler do not reach."""
    found: list[str | None] = []

    def run() -> None:
        try:
            with torch.random.fork_rng(devices=[]):
                found.append(find())
        except Exception as error:  # Whatever a release has changed, stock's code can still run.
            found.append(f"a trial failed with {type(error).__name__}: {error}")

    thread = threading.Thread(target=run, name="mlmfast-probe")
    thread.start()
    thread.join()
    return found[0]


class _Results(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    dropout_rates: Counter[float]


def _difference(model: Stock, config: Any, with_gradients: bool) -> str | None:
    torch.default_generator.manual_seed(0)
    tiny = model._known_class(config).double().requires_grad_(with_gradients)
    for parameter in tiny.parameters():  # As they start, gains and biases would hide a mix-up between them.
        parameter.data += 0.2 * torch.randn_like(parameter)
    call = _call(model, config)
    expected = _results(tiny.train(), call, with_gradients)

    for module in tiny.modules():
        if (fast := model._fast_class(type(module))) is not None:
            module.__class__ = fast
            vars(module)["_is_probe"] = True
    rates_in_kernels = _dropout_rates(tiny.base_model) if with_gradients else Counter()
    tiny.base_model.eval()
    options = {"return_logits": True} if tiny.get_output_embeddings() is not None else {}
    found = _results(tiny, call | options, with_gradients)

    if found.dropout_rates + rates_in_kernels != expected.dropout_rates:
        return "its dropout differs"
    if (name := _first_difference(found.outputs, expected.outputs, floor=0)) is not None:
        return f"its {name} differs"
    whole = sum(gradient.square().sum().item() for gradient in expected.gradients.values()) ** 0.5
    name = _first_difference(found.gradients, expected.gradients, floor=_SHARE_OF_ALL_GRADIENTS * whole)
    return None if name is None else f"the gradient of its {name} differs"


def _first_difference(found: dict[str, Tensor], expected: dict[str, Tensor], floor: float) -> str | None:
    if unshared := found.keys() ^ expected.keys():
        return min(unshared)
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            return name
        if not (found[name] - wanted).norm() <= _TOLERANCE * (wanted.norm() + floor):
            return name
    return None


def _call(model: Stock, config: Any) -> Arguments:
    """A padded batch, with the labels that this head takes."""
    task, family = None if model._head is None else model._head.task, family_of(model)
    mask = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
    ids = torch.randint(VOCAB_SIZE // 2, VOCAB_SIZE, mask.shape).masked_fill(~mask, config.pad_token_id or 0)
    if getattr(config, "mask_token_id", None) is not None:
        ids[:, 5] = config.mask_token_id
    call: Arguments = {"input_ids": ids, "attention_mask": mask.long()}
    if getattr(config, "type_vocab_size", 0) > 1:
        call["token_type_ids"] = torch.randint(2, mask.shape)

    if task is HeadKind.CHOICES:
        call = {name: tensor[None] for name, tensor in call.items()} | {"labels": torch.tensor([1])}
    elif task is HeadKind.SEQUENCES:
        call["labels"] = torch.tensor([1, 0])
    elif task is HeadKind.ANSWERS:
        call |= {"start_positions": torch.tensor([3, 9]), "end_positions": torch.tensor([7, 99])}
    elif task is HeadKind.UNMASKED_TOKENS:
        call["labels"] = ids % 2
    elif task is not None:
        call["labels"] = torch.where(mask & (ids % 3 == 0), ids % 2, -100)
    if task is HeadKind.PRE_TRAINING and family.pair_head is not None:
        call[family.pair_head.label] = torch.tensor([1, 0])
    return call | {"output_hidden_states": True, "return_dict": True}


def _results(model: Stock, call: Arguments, with_gradients: bool) -> _Results:
    model.zero_grad(set_to_none=True)
    with _DropoutsNoted() as dropouts:
        output = model(**call)
    outputs = {name: value for name, value in output.items() if isinstance(value, Tensor)}
    outputs |= {f"hidden_states[{depth}]": state for depth, state in enumerate(output.hidden_states)}
    if with_gradients:
        torch.stack([value.double().sin().mean() for value in outputs.values()]).sum().backward()
    gradients = {name: own.grad for name, own in model.named_parameters() if own.grad is not None}
    return _Results({name: value.detach() for name, value in outputs.items()}, gradients, dropouts.rates)


class _DropoutsNoted(TorchFunctionMode):
    """Nothing is dropped. A rate is noted in the backward pass, and so only if that dropout reaches a result."""

    def __init__(self) -> None:
        self.rates: Counter[float] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is torch.nn.functional.dropout:
            rate, result = options["p"] * options["training"], args[0].clone()
        elif function is torch.nn.functional.scaled_dot_product_attention:
            rate = options.pop("dropout_p", 0.0)
            result = function(*args, **options)
        else:
            return function(*args, **options)
        if rate and result.requires_grad:
            result.register_hook(lambda gradient: self.rates.update([rate]))
        return result


def _dropout_rates(base: Stock) -> Counter[float]:
    """Those that the packed path would apply."""
    family = family_of(base)
    rates = [family.embeddings_of(base).dropout_rate]
    for layer in map(family.blocks, family.layers(base)):
        rates += layer.dropout_rates
        if isinstance(layer.attention.positions, Disentangled):
            rates.append(getattr(layer.attention.positions.dropout, "p", 0.0))
    return Counter(rate for rate in rates if rate)
