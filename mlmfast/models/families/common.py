"""What several families say in the same words."""

from torch import Tensor, nn

from mlmfast.kernels.interface import Rotation
from mlmfast.models.compat.recognition import unrecognised_loss
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import AttentionBlock, FeedForwardBlock, Positions, Rotary, active_rate
from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.request import Request

ADAPTIVE_FREQUENCIES = "its rotary frequencies depend on the padded length"


def configured_layers(base: Stock) -> list[nn.Module]:
    """A model that is cut short by its config keeps the other layers, and does not run them."""
    return list(base.layers)[: base.config.num_hidden_layers]


def rotary_base_modules(rotary: type) -> dict[str, type]:
    """Of an encoder with BERT's embeddings, but rotary positions."""
    return {"embeddings.LayerNorm": nn.LayerNorm, "embeddings.dropout": nn.Dropout, "rotary_emb": rotary}


def post_norm_modules(attention: type, mlp: type) -> dict[str, type]:
    """Of such an encoder's layer."""
    return {
        "self_attn": attention,
        "post_attention_dropout": nn.Dropout,
        "post_attention_layernorm": nn.LayerNorm,
        "mlp": mlp,
        "post_mlp_dropout": nn.Dropout,
        "post_mlp_layernorm": nn.LayerNorm,
    }


def rotary_block(attention: Stock, norm: nn.Module, output_dropout: nn.Module | None = None) -> AttentionBlock:
    """Of a module with Llama's names."""
    return AttentionBlock(
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        out=attention.o_proj,
        norm=norm,
        head_dim=attention.head_dim,
        scale=attention.scaling,
        weights_dropout=attention.attention_dropout if attention.training else 0.0,
        output_dropout=0.0 if output_dropout is None else active_rate(output_dropout),
        positions=Rotary(),
    )


def gated_block(mlp: Stock, norm: nn.Module, dropout: float = 0.0) -> FeedForwardBlock:
    """Of a module with Llama's names."""
    return FeedForwardBlock((mlp.gate_proj, mlp.up_proj), mlp.act_fn, mlp.down_proj, norm, dropout, gated=True)


def rotation(rotary_emb: Stock, batch: Batch, embedded: Tensor, *layer_type: str) -> Rotation:
    """From stock's module, since a checkpoint's frequencies need not be the formula's."""
    cos, sin = rotary_emb(embedded, batch.packed.packed_positions[None], *layer_type)
    return Rotation(cos[0], sin[0])


def rotary_positions(base: Stock, batch: Batch, embedded: Tensor) -> Positions:
    return Positions({"": rotation(base.rotary_emb, batch, embedded)})


def rotary_obstacle(base: Stock, request: Request) -> str | None:
    """Dynamic scaling starts at the configured length, padding included. Any shorter call resets it."""
    rotary = base.rotary_emb
    if rotary.rope_type == "longrope":
        return ADAPTIVE_FREQUENCIES
    given = request.ids_or_embeds()
    if "dynamic" not in rotary.rope_type or not isinstance(given, Tensor) or given.ndim < 2:
        return None
    if request.position_ids is not None:
        length = int(request.position_ids.max()) + 1
    else:
        length = int(given.shape[1] if request.max_length is None else request.max_length)
    is_scaled = rotary.max_seq_len_cached > rotary.original_max_seq_len
    return ADAPTIVE_FREQUENCIES if length + is_scaled > rotary.original_max_seq_len else None


def library_loss_obstacle(model: Stock, request: Request) -> str | None:
    if "_loss_function" in model.__dict__ or request.has_ignore_index:
        return "it has a loss_function or an ignore_index of its own"
    return unrecognised_loss(getattr(model, "loss_type", None))
