"""How a head of ours tells its encoder what it has planned, through stock's forward of that head."""

from enum import Enum, auto
from typing import Any

from mlmfast.models.compat.arguments import Arguments
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.planning import Fallback
from mlmfast.models.engine.stack import Encoded


class PackedRows(Enum):
    """Which rows a head wants of its encoder, in place of transformers' output."""

    ALL = auto()
    SELECTED = auto()


class Handover:
    """Neither a named tuple nor a dataclass, which FSDP would look into."""

    def __init__(
        self,
        plan: Batch | Fallback,
        pooling: PooledRows | None = None,
        rows: PackedRows | None = None,
        encoded: Encoded | None = None,
    ) -> None:
        self.plan = plan
        self.pooling = pooling  # asks for a result that is already pooled by sequence
        self.rows = rows
        self.encoded = encoded  # from the model's owner, who has run the layers in its own way


def run_stock_head(model: Stock, arguments: Arguments, handover: Handover) -> Any:
    """Most heads pass an unknown option on to their encoder. The others are shown an encoder that has it already."""
    if not family_of(model).names_its_options:
        return model._stock_class.forward(model, **arguments, handover=handover)
    return model._stock_class.forward(_HeadWithHandover(model, handover), **arguments)


class _HeadWithHandover:
    """It stands for the head in one call. The head itself stays as it is, since other threads may be calling it."""

    def __init__(self, head: Stock, handover: Handover) -> None:
        self._head, self._encoder = head, _EncoderWithHandover(head.base_model, handover)

    def __getattr__(self, name: str) -> Any:
        return self._encoder if name == self._head.base_model_prefix else getattr(self._head, name)


class _EncoderWithHandover:
    def __init__(self, encoder: Stock, handover: Handover) -> None:
        self._encoder, self._handover = encoder, handover

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._encoder(*args, **kwargs, handover=self._handover)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)
