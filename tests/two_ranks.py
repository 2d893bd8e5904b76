"""Run by torchrun on two CPU processes. Each way of sharing a step must give what stock gives on one."""

import copy
import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from mlmfast.kernels import native
from mlmfast.kernels.triton_backend import launch
from mlmfast.models.compat.probe import probe_obstacle
from mlmfast.models.owned.packed import owned
from mlmfast.reference.tolerance import gradient_shares, output_share
from mlmfast.settings import Objective
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.ranks import Ranks, joined
from mlmfast.training.step import TrainingStep
from tests.helpers.steps import SAMPLER, packed_batches
from tests.helpers.support import gradients, loss_after_backward, ragged_batch, tiny_stock, with_ours
from tests.helpers.trainers import masked_rows, train


def sharded(model, **options):
    mesh = dist.init_device_mesh("cpu", (2,))
    for layer in model._family.layers(model.base_model):
        fsdp.fully_shard(layer, mesh=mesh, **options)
    return fsdp.fully_shard(model, mesh=mesh, **options)


def wrapped(model):
    policy = ModuleWrapPolicy({model._family.layer_class})
    model = fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )
    apply_activation_checkpointing(model, auto_wrap_policy=policy)
    return model


def whole(model, tensors):
    if not isinstance(model, fsdp.FullyShardedDataParallel):
        return [own.full_tensor() if isinstance(own, DTensor) else own for own in tensors()]
    with model.summon_full_params(model, with_grads=True):
        return [own.clone() for own in tensors()]


def share_of_one_step(distribute, kind, backend):
    os.environ["MLMFAST_BACKEND"] = backend
    torch.manual_seed(0)
    (stock, ours), batch = with_ours(tiny_stock(kind, num_hidden_layers=2)), ragged_batch()
    probe_obstacle(ours, True)  # Its own batch is not to be counted below.
    expected, model = loss_after_backward(stock, batch), distribute(ours)
    own = {name: value[dist.get_rank() :: 2] for name, value in batch.items()}
    with (
        patch.object(launch, "run", wraps=launch.run) as kernels,
        patch.object(native, "run", wraps=native.run) as jobs,
    ):
        loss = model(**own, num_items_in_batch=(batch["labels"] != -100).sum()).loss
        (2 * loss).backward()  # Ranks average their gradients.
    assert jobs.call_count == 1 and kernels.called == (backend == "triton")
    dist.all_reduce(loss := loss.detach())
    found = dict(zip(gradients(stock), whole(model, lambda: gradients(model).values()), strict=True))
    return max(output_share(loss, expected), *gradient_shares(found, gradients(stock)).values())


def share_with_a_loss_on_the_logits(distribute, kind):
    """They are not computed for the wrappers, get their gradients through them, and outlast the weights."""
    os.environ["MLMFAST_BACKEND"] = "cpu"
    torch.manual_seed(0)
    (stock, ours), batch = with_ours(tiny_stock(kind, num_hidden_layers=2)), ragged_batch((7, 7, 7, 7))
    own, model = {name: value[dist.get_rank() :: 2].clone() for name, value in batch.items()}, distribute(ours)
    stock(**batch).logits.sin().mean().backward()
    output = model(**own)
    assert not output.logits._value.is_computed
    output.logits.sin().mean().backward()
    found = dict(zip(gradients(stock), whole(model, lambda: gradients(model).values()), strict=True))
    shares = gradient_shares(found, gradients(stock))

    output = model(**own)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    return max(output_share(output.logits, stock(**own).logits), *shares.values())


def share_in_16_bit_shards():
    """Outside its layer's call a parameter is then fp32, and inside it bf16."""
    torch.manual_seed(0)
    ours, batch = with_ours(tiny_stock(transformers.BertForTokenClassification))[1], ragged_batch()
    batch["labels"] = batch["labels"].clamp(max=1)
    expected = copy.deepcopy(ours).bfloat16()(**batch).logits
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    fsdp.fully_shard(ours.bert.embeddings, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=policy)
    output = sharded(ours, mp_policy=policy)(**batch)
    output.loss.backward()
    return output_share(output.logits, expected)


def allow_fsdp(state, *args, fsdp_plugin=None, start=AcceleratorState.__init__, **kwargs):
    """accelerate turns FSDP on only for accelerators, though it works on the CPU."""
    start(state, *args, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin


def without_second_name_for_the_bias(model):
    """As docs/switching.md advises."""
    del model.cls.predictions.bias


def share_in_trainer(folder, kind, version=None, prepare=lambda model: None):
    """Trainer gives each rank its own rows of a step, and sums the numbers of labels."""
    os.environ["MLMFAST_BACKEND"] = "cpu"
    torch.manual_seed(0)
    (stock, ours), rows = with_ours(tiny_stock(kind)), masked_rows(4)
    prepare(ours)
    probe_obstacle(ours, True)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_grad_norm": 0}
    options |= {"lr_scheduler_type": "constant", "ddp_backend": "gloo"}
    wrapping = {"version": version, "transformer_layer_cls_to_wrap": [ours._family.layer_class.__name__]}
    options |= {"fsdp": True, "fsdp_config": wrapping} if version else {}
    with patch.object(native, "run", wraps=native.run) as jobs, patch.object(AcceleratorState, "__init__", allow_fsdp):
        trainer = train(ours, folder, rows, **options)
    assert isinstance(ours, fsdp.FSDPModule) == (version == 2)
    assert jobs.call_count == 4
    batch, optimizer, losses = trainer.data_collator(rows), torch.optim.SGD(stock.parameters(), 0.1), []
    for _ in range(2):
        losses.append(loss_after_backward(stock, batch))
        optimizer.step()
    found = dict(zip(dict(ours.named_parameters()), whole(ours, ours.parameters), strict=True))
    weights = [(own, stock.get_parameter(name)) for name, own in found.items()]
    assert len(weights) == len(list(stock.parameters()))
    return max(output_share(trainer.losses, torch.stack(losses)), *(output_share(*pair) for pair in weights))


def share_in_our_step():
    """AdamW and clipping would hide a gradient of the wrong size, so this step is plain SGD."""
    os.environ["MLMFAST_BACKEND"] = "cpu"
    torch.manual_seed(0)
    model, parts, results = with_ours(tiny_stock())[1], [part for part, _ in packed_batches()], []
    with joined("cpu") as both:
        for ranks, own in ((Ranks(both.device), parts), (both, parts[both.rank :: 2])):
            loss = MaskedLoss(owned(copy.deepcopy(model)), 40, SAMPLER, Objective.MLM)
            step = TrainingStep(loss, torch.optim.SGD(loss.parameters(), 0.0), ranks, torch.float32)
            step.rehearse(own[0])
            results.append((step(own), gradients(loss)))
        assert both.greatest(5 - both.rank) == 5
        assert both.sum_on_host_(np.array([1.0 + both.rank])) == 3
        assert both.on_first(lambda: 7 + both.rank) == 7
        with pytest.raises(ZeroDivisionError):
            both.on_first(lambda: 1 / both.rank)
    (expected_loss, expected), (found_loss, found) = results
    return max(output_share(found_loss, expected_loss), *gradient_shares(found, expected).values())


def main(folder):
    warnings.filterwarnings("error", "mlmfast")
    accelerator = Accelerator(cpu=True)
    bert, modern = transformers.BertForMaskedLM, transformers.ModernBertForMaskedLM
    shares = {
        "accelerate": share_of_one_step(accelerator.prepare, bert, "cpu"),
        "DDP": share_of_one_step(DistributedDataParallel, modern, "triton"),
        "FSDP 2": share_of_one_step(sharded, bert, "cpu"),
        "FSDP 2, kernels": share_of_one_step(sharded, bert, "triton"),
        "FSDP 2, pre-norm kernels": share_of_one_step(sharded, modern, "triton"),
        "FSDP 2, distances": share_of_one_step(sharded, transformers.DebertaV2ForMaskedLM, "cpu"),
        "FSDP 2, no embeddings module": share_of_one_step(sharded, transformers.EuroBertForMaskedLM, "cpu"),
        "DDP, shared layers": share_of_one_step(DistributedDataParallel, transformers.AlbertForMaskedLM, "cpu"),
        "DDP, logits": share_with_a_loss_on_the_logits(
            partial(DistributedDataParallel, find_unused_parameters=True), bert
        ),
        "FSDP 2, logits": share_with_a_loss_on_the_logits(sharded, bert),
        "FSDP 1, logits": share_with_a_loss_on_the_logits(wrapped, modern),
        "FSDP 2, bf16": share_in_16_bit_shards(),
        "FSDP 1": share_of_one_step(wrapped, modern, "torch"),
        "FSDP 1, kernels": share_of_one_step(wrapped, bert, "triton"),
        "Trainer, DDP": share_in_trainer(folder, bert),
        "Trainer, FSDP 2": share_in_trainer(folder, modern, version=2),
        "Trainer, FSDP 2, BERT": share_in_trainer(folder, bert, 2, without_second_name_for_the_bias),
        "our own step": share_in_our_step(),
    }
    if dist.get_rank() == 0:
        (folder / "shares.json").write_text(json.dumps(shares))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
