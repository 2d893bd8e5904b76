"""Which modules may hand the residual stream's 16-bit copy on to the next."""

from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.plain import is_fast, is_plain
from mlmfast.ops.steps.stream_copy import StreamCopy


def copy_through(module: Stock, stream_copy: StreamCopy | None) -> StreamCopy | None:
    """What to call the embeddings or a layer with: None unless the call runs our forward, once, and nothing else.

    A hook or a wrapper could change the stream unseen. A checkpoint would keep the copy alive, and must do the same
    work when it runs again. The products after such a module, and its own first, cast the stream themselves.
    """
    if stream_copy is None:
        return None
    kind: Stock = type(module)
    runs_alone = is_fast(module) and kind.forward is kind._our_forward and is_plain(module, kind)
    if runs_alone and not (module.training and getattr(module, "gradient_checkpointing", False)):
        return stream_copy
    stream_copy.forget()
    return None
