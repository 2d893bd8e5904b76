"""How a head of ours tells its encoder what it has planned, through stock's forward of that head."""

from mlmfast.models.compat.arguments import Arguments
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import Stock, family_of


class Handover:
    """Neither a named tuple nor a dataclass, which FSDP would look into."""

    def __init__(self, plan: Batch | str, pooling: PooledRows | None = None, selected_only: bool | None = None) -> None:
        self.plan = plan  # the packed call, or the reason why stock's code must run
        self.pooling = pooling  # asks for a result that is already pooled by sequence
        self.selected_only = selected_only  # If set, asks for packed rows: the selected ones, or else all.
        self.output_attentions: bool | None = None  # the caller's value, where this travels in its place

    def __bool__(self) -> bool:
        return bool(self.output_attentions)


def with_handover(model: Stock, arguments: Arguments, handover: Handover) -> Arguments:
    """Some heads pass no unknown option on. There it travels as `output_attentions`, which they pass on unread."""
    if not family_of(model).names_its_options:
        return arguments | {"handover": handover}
    handover.output_attentions = arguments.get("output_attentions")
    return arguments | {"output_attentions": handover}


def is_handed_over(arguments: Arguments) -> bool:
    return "handover" in arguments or isinstance(arguments.get("output_attentions"), Handover)


def take_handover(arguments: Arguments) -> Handover | None:
    """Leaves the arguments as the caller gave them."""
    in_place_of_option = arguments.get("output_attentions")
    if isinstance(in_place_of_option, Handover):
        arguments["output_attentions"] = in_place_of_option.output_attentions
        return in_place_of_option
    return arguments.pop("handover", None)
