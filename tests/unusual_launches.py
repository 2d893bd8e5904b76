"""Compiles what a BERT-base step does not launch. A program of its own, since the suite's Triton interprets."""

import json
import sys
from dataclasses import asdict

import torch
import transformers

import mlmfast
from benchmarks.machine_code import read_all, tables_of
from benchmarks.step_counts import recorded_launches
from benchmarks.workloads import workload
from mlmfast.kernels.cross_entropy import cross_entropy_rows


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
    logits, labels = torch.empty(3, 250_048, dtype=torch.float16), torch.empty(3, dtype=torch.int32)
    cross_entropy_rows(logits, labels, 250_002, 0.1, True, upstream=torch.empty(3), predictions=labels)


def print_cost_of_dropout():
    """With the tile that dropout is launched with, for both."""
    with recorded_launches() as launches:
        for kind in ("plain", "dropout"):
            workload(f"attention_forward/to_1024/{kind}", torch.device("meta"))()
    pair = [own._replace(constants=launches[1].constants) for own in launches]
    print(json.dumps([asdict(read_all([own], "sm_90")[0]) for own in pair]))


if __name__ == "__main__":
    architecture = sys.argv[sys.argv.index("--architecture") + 1]
    with tables_of(architecture), recorded_launches() as launches, torch.device("meta"):
        launch_unusual_things()
    print(json.dumps([asdict(kernel) for kernel in read_all(launches, architecture)]))
