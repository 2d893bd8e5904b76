"""Compiles what a BERT-base step does not launch. A program of its own, since the suite's Triton interprets."""

import itertools
import json
import sys
from dataclasses import asdict

import torch
import transformers

import mlmfast
from benchmarks.machine_code import absent_card, read_all, tables_of
from benchmarks.step_counts import recorded_launches
from benchmarks.workloads import workload
from mlmfast.kernels.interface import Dropout
from mlmfast.kernels.triton_backend import cross_entropy_rows, gated_activation, gather_rows, launch


def attention(dtype, head_dim, longest, **options):
    q = torch.empty(longest, 1, head_dim, dtype=dtype, requires_grad=True)
    cu_seqlens = torch.empty(2, dtype=torch.int32)
    mlmfast.ops.attention(q, q, q, cu_seqlens, cu_seqlens, longest, longest, **options).sum().backward()


def launch_unusual_things():
    attention(torch.float16, 128, 2000, window=1, dropout_p=0.1)
    attention(torch.bfloat16, 64, 2000)
    attention(torch.bfloat16, 32, 100, window=7)
    attention(torch.bfloat16, 1, 1)
    sizes = {"hidden_size": 78, "num_attention_heads": 3, "intermediate_size": 101, "num_hidden_layers": 1}
    model = mlmfast.AutoModelForMaskedLM.from_config(transformers.BertConfig(**sizes, hidden_act="gelu_new"))
    ids = torch.empty(1, 1, dtype=torch.int64)
    model.train()(ids, labels=ids, max_labels=1).loss.backward()
    with torch.no_grad():
        model.eval()(inputs_embeds=torch.empty(1, 1, 78), labels=ids, max_labels=1)
    config = transformers.ModernBertConfig(**sizes | {"num_hidden_layers": 2}, mlp_dropout=0.1, norm_bias=True)
    mlmfast.AutoModel.from_config(config).half().train()(ids, cu_seq_lens_q=torch.empty(2, dtype=torch.int32))[
        0
    ].sum().backward()
    logits, labels = torch.empty(3, 250_048, dtype=torch.float16), torch.empty(3, dtype=torch.int32)
    cross_entropy_rows(
        logits,
        labels=labels,
        classes=250_002,
        smoothing=0.1,
        gradient=True,
        upstream=torch.empty(3),
        predictions=labels,
    )


def print_cost_of_dropout():
    """With the tile that dropout is launched with, for both."""
    with recorded_launches() as launches:
        for kind in ("plain", "dropout"):
            workload(f"attention_forward/to_1024/{kind}", torch.device("meta"))()
    pair = [own._replace(constants=launches[1].constants) for own in launches]
    print(json.dumps([asdict(read_all([own], "sm_90")[0]) for own in pair]))


def compare_launches():
    """Varies all that Triton specialises on. Each launch goes through `launch.run` and then straight through Triton."""
    received, remembering = [], launch.run

    def both(kernel, programs, args, constants):
        remembering(kernel, programs, args, constants)
        kernel[(programs,)](*args, **constants)
        # Tensors must be the same objects. Elements 6 to 8 are for profilers, of which none listens.
        ours, direct = ([id(x) if torch.is_tensor(x) else x for x in own[:6] + own[9:]] for own in received[-2:])
        assert ours == direct

    launch.run, seed = both, torch.ones(1, dtype=torch.int64)
    with absent_card(90, lambda *args: received.append(args)):
        for rows, start, dtype in itertools.product(
            (1, 16, 17, 19, 21, 32, 48), (0, 1), (torch.bfloat16, torch.float32)
        ):
            values = torch.empty(1 + rows * 32, dtype=dtype)[start:][: rows * 32].view(rows, 32)
            gather_rows(values, index=torch.zeros(rows, dtype=torch.int32), dtype=dtype)
            for rate in (0.0, 0.1, 0.75) * (start == 0):
                gated_activation(values, function="gelu", dropout=Dropout(seed if rate else None, 2, rate))
    print(json.dumps([len(received) // 2, len({own[4] for own in received})]))


if __name__ == "__main__":
    architecture = sys.argv[sys.argv.index("--architecture") + 1]
    with tables_of(architecture), recorded_launches() as launches, torch.device("meta"):
        launch_unusual_things()
    print(json.dumps([asdict(kernel) for kernel in read_all(launches, architecture)]))
