"""What several test files need."""

import copy
import os
import statistics
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers

import mlmfast
from mlmfast.kernels import cpu_products
from mlmfast.kernels.cpu_backend.calls import usable_instruction_sets
from mlmfast.models.engine import embeddings, layer
from mlmfast.models.loading.hub_kernels import WITHOUT_HUB_KERNELS
from mlmfast.reference.tolerance import gradient_shares, output_share, share_of_tolerance

EVERY_KERNEL = {
    *("sample", "pack", "embeddings", "sum_runs", "add_carries", "gather_rows", "column_sum", "cross_entropy"),
    *("attention_forward", "attention_query_gradient", "attention_key_gradient"),
    *("residual_norm", "norm_backward", "bias_activation", "bias_activation_backward"),
}

WITH_OUR_TOOLS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

ROOT = Path(__file__).parents[2]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = [pytest.param(dtype, id=str(dtype)[6:]) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
SMALL_MODEL = "google/bert_uncased_L-2_H-128_A-2"
HAS_GTE = hasattr(transformers, "GteConfig")  # transformers 5.17 has not.
FAMILIES = (
    *("Bert", "Roberta", "XLMRoberta", "DistilBert", "ModernBert", "DebertaV2", "MPNet", "Esm", "Electra", "Albert"),
    *("Camembert", "NomicBert", "EuroBert", "JinaEmbeddingsV3", "Esmc"),
    *(["Gte"] if HAS_GTE else []),
)
VOCAB, MASK_ID = 97, 1
needs_gte = pytest.mark.skipif(not HAS_GTE, reason="this release of transformers has no GTE")
too_large_to_emulate = pytest.mark.not_emulated("at this size it would take minutes to hours")
# What sets a family's published checkpoints apart, at a tiny size.
TRAITS = {
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
        "max_relative_positions": 16,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "pooler_hidden_size": 48,
    },
    "mpnet": {"pad_token_id": 1},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": MASK_ID},
    "esmc": {"mask_token_id": MASK_ID},
    "gte": {"type_vocab_size": 2},
    "jina_embeddings_v3": {"type_vocab_size": 2},
    "electra": {"embedding_size": 32},
    "albert": {"embedding_size": 32},
    "eurobert": {"num_key_value_heads": 1, "head_dim": 12, "mask_token_id": MASK_ID},
}


def dropout_rates(config, rate):
    """ESM's `token_dropout` is a switch, and no rate."""
    return {key: rate for key in config.to_dict() if "dropout" in key and key != "token_dropout"}


@contextmanager
def downloading(name):
    try:
        yield
    except OSError as error:
        pytest.skip(f"could not download {name}: {str(error).splitlines()[0]}")


def load_pretrained(name, kind=transformers.AutoModelForMaskedLM):
    with downloading(name):
        config = transformers.AutoConfig.from_pretrained(name)
        config.update(dropout_rates(config, 0.0))
        stock = kind.from_pretrained(name, config=config, **WITHOUT_HUB_KERNELS)
        return stock.to(DEVICE), transformers.AutoTokenizer.from_pretrained(name)


def tiny_config(kind=transformers.BertForMaskedLM, **changes):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 64}
    defaults, ids = kind.config_class().to_dict(), {"vocab_size": VOCAB, "pad_token_id": 0}
    ids |= {key: None for key in defaults if key.endswith("token_id") and key not in ids}
    sizes["hidden_dim" if "hidden_dim" in defaults else "intermediate_size"] = 80
    if "local_attention" in defaults:
        sizes |= {"local_attention": 8, "num_hidden_layers": 3, "global_attn_every_n_layers": 2}
    traits = TRAITS.get(defaults["model_type"], {})
    return kind.config_class(**sizes | dropout_rates(kind.config_class(), 0.0) | ids | traits | changes)


def tiny_stock(kind=transformers.BertForMaskedLM, **changes):
    """With every parameter random: initial biases and gains would hide a mix-up between them."""
    model = kind(tiny_config(kind, **changes))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(DEVICE).train()


def with_ours(stock):
    return stock, mlmfast.optimize(copy.deepcopy(stock))


def ragged_batch(lengths=(19, 5, 1, 12), left=False):
    columns = torch.arange(max(lengths))
    mask = ((columns.flip(0) if left else columns) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, VOCAB, mask.shape) * mask
    labelled = (torch.rand(mask.shape) < 0.3) & mask.bool()
    labelled[0, max(lengths) // 2] = bool(mask[0, max(lengths) // 2])
    batch = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": torch.randint(2, mask.shape) * mask,
        "labels": torch.where(labelled, torch.randint(VOCAB, mask.shape), -100),
    }
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def packed_form(batch, per_sequence=()):
    """As DataCollatorWithFlattening makes it, with its boundaries. The named columns have a row for each sequence."""
    real = batch["attention_mask"].bool()
    tokens = without(batch, "attention_mask", *per_sequence) | {"position_ids": real.cumsum(1) - 1}
    boundaries = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)).int()
    packing = {"cu_seq_lens_q": boundaries, "max_length_q": real.shape[1]}
    return without(batch, "attention_mask") | {name: value[real][None] for name, value in tokens.items()} | packing


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_within_tolerance(shares):
    assert shares
    assert not {name: share for name, share in shares.items() if not share <= 1}


def assert_same_output(ours, stock):
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    assert output_share(ours, stock) <= 1


def assert_same_gradients(ours, stock):
    assert gradients(ours).keys() == gradients(stock).keys()
    assert_within_tolerance(gradient_shares(gradients(ours), gradients(stock)))


def loss_after_backward(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss


def assert_same_step(stock, ours, batch, our_batch=None):
    with fast_path_only():
        loss = loss_after_backward(ours, our_batch or batch)
    assert_same_output(loss, loss_after_backward(stock, batch))
    assert_same_gradients(ours, stock)


def shares_in_low_precision(stock, ours, batch, autocast_dtype):
    """The kernels' rule over a whole model, whose results must also have stock's dtypes.

    One small gradient's error is a few roundings, and two runs of stock itself can differ threefold in it. So the rule
    is applied to all gradients as one, and to the median gradient.
    """
    versions, dtypes, real = [], [], batch["attention_mask"].bool()
    for model, dtype in ((ours, autocast_dtype), (stock, autocast_dtype), (copy.deepcopy(stock).double(), None)):
        model.zero_grad()
        with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None), fast_path_only():
            loss = model(**batch).loss
            with torch.no_grad():
                output = model(**without(batch, "labels"), output_hidden_states=True)
        (64 * loss).backward()
        versions.append([output.logits[real], output.hidden_states[-1][real], *gradients(model).values()])
        dtypes.append([result.dtype for result in (loss, *versions[-1])])
    assert dtypes[0] == dtypes[1]
    logits, hidden, *each = zip(*versions, strict=True)
    joined = (torch.cat([gradient.flatten() for gradient in results[2:]]) for results in versions)
    return {
        "logits": share_of_tolerance(*logits),
        "hidden": share_of_tolerance(*hidden),
        "all gradients": share_of_tolerance(*joined, gradient=True),
        "median gradient": statistics.median(share_of_tolerance(*own, gradient=True) for own in each),
    }


@contextmanager
def fast_path_only():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mlmfast")
        yield


def is_probing():
    """Whether this is the probe's tiny model, which only the first test of a process that needs it would see."""
    return threading.current_thread().name == "mlmfast-probe"


def noted_dropouts(monkeypatch):
    """The site and the rate of each dropout from now on."""
    seen, dropout_at = [], layer.dropout_at

    def note(seed, site, rate):
        if not is_probing():
            seen.append((site, rate))
        return dropout_at(seed, site, rate)

    monkeypatch.setattr(layer, "dropout_at", note)
    monkeypatch.setattr(embeddings, "dropout_at", note)
    return seen


def saved_with_gaps():
    """Each tensor that is saved inside comes back to the backward pass with a zero after every element."""
    return torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.detach, lambda tensor: torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]
    )


def use_libraries_for_products(monkeypatch):
    """As at real sizes. A tiny model's products would otherwise be our own, inside a native program."""
    monkeypatch.setattr(cpu_products, "_MOST_SMALL_WORK", 0)


def use_instruction_set(name, monkeypatch):
    if name not in usable_instruction_sets():
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setenv("MLMFAST_CPU", name)


def on_threads(count, function):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(before)


def run_python(*arguments, **variables):
    """In a process of its own, in which Triton compiles unless told otherwise."""
    environment = without(os.environ, "TRITON_INTERPRET", "MLMFAST_BACKEND", "PYTEST_XDIST_WORKER") | variables
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def output_of(*arguments, **variables):
    result = run_python(*arguments, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
