"""Under autocast the residual stream is fp32, and the products read a 16-bit copy that the norm wrote beside it."""

import copy

import pytest
import torch
import transformers

from benchmarks.step_counts import autocast_on_meta, count_step, recorded_launches
from mlmfast.kernels import cpu_backend
from mlmfast.ops.passes import linear
from mlmfast.reference.tolerance import share_of_tolerance
from mlmfast.selfcheck.proofs import Prover
from tests.helpers.guards import guarded
from tests.helpers.support import (
    DEVICE,
    assert_within_tolerance,
    fast_path_only,
    ragged_batch,
    tiny_config,
    tiny_stock,
    with_ours,
    without,
)

each_norm = pytest.mark.parametrize("kernel", ["embedded_stream", "post_norm_stream"])


@each_norm
@pytest.mark.short
@pytest.mark.parametrize(("dtype", "width", "rate"), [(torch.bfloat16, 768, 0.1), (torch.float16, 77, 0.0)], ids=str)
def test_a_triton_norm_writes_the_stream_and_its_copy(kernel, dtype, width, rate):
    with guarded():
        shares = getattr(Prover(DEVICE, dtype), kernel)(33, width, rate=rate)
    assert_within_tolerance(shares)


@each_norm
@pytest.mark.host
def test_a_cpu_norm_writes_the_stream_and_its_copy(kernel):
    assert_within_tolerance(getattr(Prover("cpu", torch.bfloat16, kernels=cpu_backend), kernel)(33, 77, rate=0.1))


def test_a_freshly_initialised_model_errs_like_stock(triton_backend):
    """Its layers add little to the stream, so one rounding of the stream is several times stock's whole error."""
    stock, ours = with_ours(transformers.BertModel(tiny_config(transformers.BertModel)).to(DEVICE))
    batch = without(ragged_batch(), "labels")
    real = batch["attention_mask"].bool()
    with torch.no_grad():
        exact = copy.deepcopy(stock).double()(**batch).last_hidden_state[real]
        with torch.autocast(DEVICE.type, torch.bfloat16), fast_path_only():
            ours, plain = (model(**batch).last_hidden_state[real] for model in (ours, stock))
    assert ours.dtype == plain.dtype
    assert share_of_tolerance(ours, plain, exact) <= 1


@pytest.mark.host
@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16], ids=str)
def test_on_a_card_every_norm_gives_fp32_even_after_a_product(parameters):
    """ALBERT's stream starts from a 16-bit product."""
    with torch.device("meta"):
        model = with_ours(transformers.AlbertModel(tiny_config(transformers.AlbertModel)).to(parameters))[1]
        ids, boundaries = torch.empty(1, 9, dtype=torch.int64), torch.empty(2, dtype=torch.int32)
    with recorded_launches() as launches, autocast_on_meta(torch.bfloat16):
        model(ids, cu_seq_lens_q=boundaries)
    norms = [dict(zip(own.kernel.arg_names, own.args, strict=False)) for own in launches if own.name == "residual_norm"]
    assert [(own["output"].dtype, own["output_copy"].dtype) for own in norms] == [(torch.float32, torch.bfloat16)] * 4


@pytest.mark.host
def test_a_further_layer_brings_no_cast():
    shallow, deep = (count_step(tiny_config(num_hidden_layers=layers), batch=2, length=16) for layers in (2, 3))
    assert deep.other_launches["mm"] > shallow.other_launches["mm"]
    assert all(deep.other_launches[cast] == shallow.other_launches[cast] for cast in ("_to_copy", "copy_"))


class Tampering(torch.nn.Linear):
    def forward(self, values):
        values.data.neg_()
        return super().forward(values)


def negate_output(module, args, output):
    output.data.neg_()


def negate_input(module, args):
    args[0].data.neg_()


# Any other hook sends the whole call to stock's code.
negate_output.__module__ = negate_input.__module__ = "torch.distributed.tampering"
TAMPERINGS = {
    "after the embeddings": lambda model: model.embeddings.register_forward_hook(negate_output),
    "after a layer": lambda model: model.encoder.layer[0].register_forward_hook(negate_output),
    "before a layer": lambda model: model.encoder.layer[1].register_forward_pre_hook(negate_input),
    "in a linear module": lambda model: setattr(model.encoder.layer[1].attention.self.value, "__class__", Tampering),
}


@pytest.mark.parametrize("place", TAMPERINGS)
def test_an_edit_of_the_stream_that_leaves_no_trace_reaches_the_products(place, triton_backend, monkeypatch):
    model, ids = with_ours(tiny_stock(transformers.BertModel))[1], ragged_batch((5,))["input_ids"]
    TAMPERINGS[place](model)
    forward = linear._Multiply.forward

    def without_the_copy(op, run, tensors):
        return forward(op, run, [tensors[0], None, *tensors[2:]])

    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16), fast_path_only():
        with_copies = model(ids).last_hidden_state
        monkeypatch.setattr(linear._Multiply, "forward", without_the_copy)
        assert torch.equal(with_copies, copy.deepcopy(model)(ids).last_hidden_state)
