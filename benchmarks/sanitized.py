"""What compute-sanitizer watches: small training steps that launch every kernel, at ragged and odd sizes."""

from functools import partial

import torch
import transformers

import mlmfast

_DEBERTA = partial(
    transformers.DebertaV2Config, relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=16
)
_SHARED_KEYS = partial(transformers.EuroBertConfig, num_key_value_heads=1)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sampler = mlmfast.MaskSampler(1001, 1, [0])
    for kind, dtype, width, lengths in [
        (transformers.BertConfig, torch.bfloat16, 128, [300, 1, 0, 129]),
        (transformers.BertConfig, torch.bfloat16, 128, [100, 31]),
        (transformers.BertConfig, torch.float16, 52, [17, 30]),
        (transformers.BertConfig, torch.float32, 52, [70, 3]),
        (transformers.RobertaConfig, torch.bfloat16, 128, [300, 31]),
        (transformers.ModernBertConfig, torch.bfloat16, 128, [300, 1, 0, 129]),
        (transformers.ModernBertConfig, torch.float16, 52, [100, 30]),
        (_DEBERTA, torch.bfloat16, 128, [150, 1, 0, 33]),
        (_DEBERTA, torch.float32, 52, [70, 3]),
        (transformers.MPNetConfig, torch.bfloat16, 128, [150, 150]),
        (_SHARED_KEYS, torch.bfloat16, 128, [150, 1, 0, 33]),
    ]:
        config = kind(
            pad_token_id=0,
            vocab_size=1001,
            hidden_size=width,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=3 * width,
        )
        model = mlmfast.AutoModelForMaskedLM.from_config(config).to(device).train()
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
        ids = torch.randint(2, 1001, mask.shape, device=device) * mask
        flat = torch.cat([ids[mask], ids[0, :5]])[None]
        cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0)
        padded, packed = sampler(ids, mask, step=0), sampler(flat, cu_seqlens=cu_seqlens, step=0)
        for strategy in ("word", "span"):
            mlmfast.MaskSampler(1001, 1, [0], strategy=strategy, rate=0.6)(ids, mask, step=0, word_ids=ids % 2)
        packing = {"cu_seq_lens_q": cu_seqlens, "max_length_q": max(lengths), "max_labels": packed.max_labels}
        q = torch.randn(flat.shape[1], 2, width // 2, device=device, requires_grad=True)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(padded.input_ids, mask, labels=padded.labels).loss
            loss = loss + model(packed.input_ids, labels=packed.labels, **packing).loss
            windowed = mlmfast.ops.attention(q, q, q, cu_seqlens, cu_seqlens, max(lengths), max(lengths), window=9)
        (loss + windowed.mean()).backward()
        print(f"{dtype}, lengths {lengths}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
