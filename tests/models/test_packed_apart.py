"""Each text of a packed batch gives what it gives alone, also where stock's code runs."""

import pytest
import torch
import transformers
from torch import nn

from tests.helpers.heads import kinds, labelled
from tests.helpers.support import (
    DEVICE,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    integers,
    packed_form,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)

pytestmark = pytest.mark.filterwarnings("ignore:mlmfast. running transformers' own")


def hooked(model):
    """As a monitor would, which sends every call to stock's code."""
    next(own for own in model.base_model.modules() if isinstance(own, nn.Linear)).register_forward_hook(lambda *_: None)
    return model


def flat_batch(kind):
    batch = labelled(kind, ragged_batch())
    return packed_form(batch, [name for name, value in batch.items() if value.ndim == 1])


@pytest.mark.host
@kinds("Model", "MaskedLM", "PreTraining", "Next", "Classification", "Answering")
def test_stocks_path_gives_what_the_packed_path_gives(kind):
    (fast, slow), packed = with_ours(with_ours(tiny_stock(kind))[1]), flat_batch(kind)
    outputs = [model(**packed, output_hidden_states=True) for model in (hooked(slow), fast)]
    assert list(outputs[0]) == list(outputs[1])
    tensors = [[*without(own, "hidden_states").values(), *own.hidden_states] for own in outputs]
    for found, expected in zip(*tensors, strict=True):
        assert_same_output(found, expected)
    for own in tensors:
        sum(value.sin().mean() for value in own).backward()
    assert_same_gradients(slow, fast)


@pytest.mark.parametrize("path", ["packed", "stock"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("marks", ["positions", "boundaries", "numbers"])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "MPNet"])
def test_each_way_in_which_the_collator_marks_texts(family, marks, count, path):
    stock, ours = with_ours(tiny_stock(getattr(transformers, f"{family}Model")))
    texts = [[5, 6, 7, 8], [20, 21], [9, 30, 31]][:count]
    collate = transformers.DataCollatorWithFlattening(
        return_position_ids=marks != "numbers",
        return_flash_attn_kwargs=marks == "boundaries",
        return_seq_idx=marks == "numbers",
    )
    batch = without(collate([{"input_ids": ids} for ids in texts]), "labels")
    batch = {name: own.to(DEVICE) if isinstance(own, torch.Tensor) else own for name, own in batch.items()}
    alone = torch.cat([stock(integers([ids], torch.int64))[0] for ids in texts], 1)
    assert_same_output((hooked(ours) if path == "stock" else ours)(**batch, return_dict=False)[0], alone)


def test_attentions_have_a_block_for_each_text_and_spare_tokens_and_empty_texts_are_allowed():
    stock, ours = with_ours(tiny_stock(transformers.BertModel, attn_implementation="eager"))
    ids = integers([[5, 6, 7, 8, 9, 3]], torch.int64)
    output = ours(ids, cu_seq_lens_q=integers([0, 2, 2, 5]), output_attentions=True)
    first, second = (stock(own, output_attentions=True) for own in (ids[:, :2], ids[:, 2:5]))
    blocks = (first.attentions[1][0, 2], second.attentions[1][0, 2], torch.zeros(1, 1, device=DEVICE))
    assert_same_output(output.attentions[1][0, 2], torch.block_diag(*blocks))
    assert_same_output(output.pooler_output[::2], torch.cat([first.pooler_output, second.pooler_output]))
    assert output.pooler_output.isfinite().all() and not output.last_hidden_state[0, 5].any()


def test_a_patched_head_and_a_replaced_one_get_a_row_for_each_text(monkeypatch):
    class First(nn.Linear):
        def forward(self, states):
            return super().forward(states[:, 0])

    kind = transformers.RobertaForSequenceClassification
    stock, batch = tiny_stock(kind), labelled(kind, ragged_batch())
    stock.classifier = First(48, 2, device=DEVICE)
    stock, ours = with_ours(stock)
    assert_same_step(stock, ours, batch, packed_form(batch, ["labels"]))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, **call: forward(self, **call))
    assert_same_output(ours(**packed_form(batch, ["labels"])).logits, stock(**batch).logits)


def test_accumulation_divides_the_same_sum():
    fast, slow = with_ours(with_ours(tiny_stock())[1])
    packed = flat_batch(transformers.BertForMaskedLM) | {"num_items_in_batch": 100}
    assert_same_output(hooked(slow)(**packed).loss, fast(**packed).loss)


@pytest.mark.host
def test_what_cannot_be_kept_apart_is_refused():
    ours, ids = with_ours(tiny_stock(transformers.BertModel).cpu().eval())[1], torch.tensor([[5, 6, 7]])
    restarting, counting = torch.tensor([[0, 1, 0]]), torch.tensor([[0, 1, 2]])
    with pytest.raises(ValueError, match="packed input with a cache or an encoder's states cannot be kept apart"):
        ours(ids, cu_seq_lens_q=torch.tensor([0, 2, 3]), encoder_hidden_states=torch.ones(1, 2, 48))
    with pytest.raises(ValueError, match=r"cu_seq_lens_q\[2\] is 9"):
        ours(ids, cu_seq_lens_q=torch.tensor([0, 2, 9]), is_causal=True)

    def total(scale, positions):
        return ours(inputs_embeds=scale * torch.ones(1, 3, 48), position_ids=positions)[0].sum()

    assert torch.func.grad(total)(torch.tensor(1.0), counting).isfinite()
    with pytest.raises(ValueError, match="cannot be kept apart while the call is traced"):
        torch.func.grad(total)(torch.tensor(1.0), restarting)
    program = torch.export.export(ours, (ids,), {"position_ids": counting}).module()
    assert_same_output(program(ids, position_ids=counting)[0], ours(ids)[0])
    with pytest.raises(RuntimeError, match="cannot be kept apart while the call is traced"):
        program(ids, position_ids=restarting)
