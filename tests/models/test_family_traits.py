"""What is particular to the families that are not BERT, RoBERTa, DistilBERT or ModernBERT."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import (
    AlbertForMaskedLM,
    DebertaV2ForMaskedLM,
    DebertaV2ForSequenceClassification,
    DebertaV2Model,
    ElectraForMaskedLM,
    ElectraForMultipleChoice,
    EsmcForMaskedLM,
    EsmcForSequenceClassification,
    EsmForMaskedLM,
    EuroBertForMaskedLM,
    EuroBertForSequenceClassification,
    JinaEmbeddingsV3ForMaskedLM,
    MPNetForMaskedLM,
    NomicBertForMaskedLM,
)

from benchmarks import configs
from benchmarks.footprint import footprint
from mlmfast.models.families import MODEL_TYPES, family_named
from tests.helpers.heads import KINDS, assert_same_results, labelled, results
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    HAS_GTE,
    MASK_ID,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    dropout_rates,
    fast_path_only,
    gradients,
    integers,
    loss_after_backward,
    needs_gte,
    noted_dropouts,
    packed_form,
    ragged_batch,
    tiny_stock,
    too_large_to_emulate,
    with_ours,
    without,
)

MASKED_LMS = [getattr(transformers, f"{family}ForMaskedLM") for family in FAMILIES]
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}}
GteForMaskedLM = getattr(transformers, "GteForMaskedLM", None)


def named(value):
    return getattr(value, "__name__", str(value))


def test_the_registry_has_each_familys_model_type_and_every_head():
    families = {name: family_named(module) for name, module in MODEL_TYPES.items() if HAS_GTE or name != "gte"}
    assert all(family.base_class.config_class.model_type == name for name, family in families.items())
    assert {kind for family in families.values() for kind in (family.base_class, *family.heads)} == set(KINDS)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (DebertaV2ForMaskedLM, {"share_att_key": False, "norm_rel_ebd": "none"}),
        (DebertaV2ForMaskedLM, {"pos_att_type": ["c2p"], "share_att_key": False}),
        (DebertaV2ForMaskedLM, {"pos_att_type": ["p2c"], "position_buckets": -1}),
        (DebertaV2ForMaskedLM, {"pos_att_type": []}),
        (DebertaV2ForMaskedLM, {"relative_attention": False, "position_biased_input": True, "type_vocab_size": 2}),
        (DebertaV2ForMaskedLM, {"position_buckets": 100, "max_relative_positions": 200}),  # more buckets than distances
        (DebertaV2ForMaskedLM, {"embedding_size": 32, "position_biased_input": True, "type_vocab_size": 2}),
        (DebertaV2ForMaskedLM, {"legacy": False}),
        (MPNetForMaskedLM, {"pad_token_id": 5, "hidden_act": "relu", "relative_attention_num_buckets": 40}),
        (EsmForMaskedLM, {"position_embedding_type": "absolute", "emb_layer_norm_before": True}),
        (EsmForMaskedLM, {"position_embedding_type": "absolute", "token_dropout": False}),
        (EsmForMaskedLM, {"token_dropout": False, "hidden_act": "relu"}),
        (ElectraForMaskedLM, {"embedding_size": 48, "hidden_act": "relu"}),
        (AlbertForMaskedLM, {"num_hidden_layers": 5, "num_hidden_groups": 2, "inner_group_num": 2}),
        (NomicBertForMaskedLM, {"hidden_act": "relu", "head_dim": 8}),
        (NomicBertForMaskedLM, DYNAMIC),  # The batch is shorter than the length at which it starts.
        (EuroBertForMaskedLM, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        (EuroBertForMaskedLM, {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_act": "gelu"}),
        pytest.param(GteForMaskedLM, {"type_vocab_size": 0, "hidden_act": "relu"}, marks=needs_gte),
        (JinaEmbeddingsV3ForMaskedLM, {"hidden_act": "relu", "tie_word_embeddings": False}),
        (EsmcForMaskedLM, {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu"}),
    ],
    ids=named,
)
@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.filterwarnings("ignore:mlmfast.*a masked position comes before a token")
def test_config_switches(kind, changes, left):
    (stock, ours), batch = with_ours(tiny_stock(kind, **changes)), labelled(kind, ragged_batch((45, 5, 2, 12), left))
    assert_same_step(stock, ours, batch)
    assert_same_results(results(ours, batch), results(stock, batch), ours, stock)
    with torch.no_grad():
        found, expected = (model(**batch, output_hidden_states=True).hidden_states for model in (ours, stock))
    for state, wanted in zip(found, expected, strict=True):
        assert_same_output(state, wanted)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        (DebertaV2ForMaskedLM, {"conv_kernel_size": 3}, "conv_kernel_size is above 0"),
        (DebertaV2ForSequenceClassification, {"conv_kernel_size": 3}, "conv_kernel_size is above 0"),
        (ElectraForMultipleChoice, {"summary_type": "mean"}, "summary_type is 'mean'"),
        (ElectraForMultipleChoice, {"summary_type": "last"}, "summary_type is 'last'"),
        (NomicBertForMaskedLM, DYNAMIC | {"max_position_embeddings": 16}, "depend on the padded length"),
        (EuroBertForMaskedLM, DYNAMIC | {"max_position_embeddings": 16}, "depend on the padded length"),
        (EuroBertForMaskedLM, {"head_dim": 130}, "heads are wider than 128"),
    ],
    ids=named,
)
def test_a_switch_that_the_packed_path_lacks_runs_stocks_code_and_says_why(kind, changes, reason):
    (stock, ours), batch = with_ours(tiny_stock(kind, **changes)), labelled(kind, ragged_batch())
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(ours(**batch).logits, stock(**batch).logits)


def test_a_short_call_resets_dynamic_frequencies_as_in_stock():
    stock, ours = with_ours(tiny_stock(NomicBertForMaskedLM, max_position_embeddings=16, **DYNAMIC))
    for length in (30, 16):  # At exactly the configured length, stock keeps what the longer call left.
        batch = ragged_batch((length, 5))
        with pytest.warns(UserWarning, match="padded length") if length == 30 else fast_path_only():
            assert torch.equal(ours(**batch).logits, stock(**batch).logits)
    assert_same_step(stock, ours, ragged_batch((15, 5)))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("deberta-v3", marks=too_large_to_emulate),
        "electra",
        "camembert",
        "nomic-bert",
        "eurobert",
        "jina-v3",
        "esmc",
        pytest.param("gte", marks=needs_gte),
    ],
)
def test_published_configs_with_drawn_weights(name):
    """Two layers and a small vocabulary. At 600 tokens, DeBERTa's distances pass through all of its buckets."""
    config = configs.FAMILIES[name](num_hidden_layers=2, vocab_size=97, pad_token_id=0, bos_token_id=2, eos_token_id=3)
    config.update(dropout_rates(config, 0.0) | {"initializer_range": 0.05})
    stock, ours = with_ours(transformers.AutoModelForMaskedLM.from_config(config).to(DEVICE).train())
    batch = without(ragged_batch((600 if name == "deberta-v3" else 150, 40)), "token_type_ids")
    assert_same_step(stock, ours, batch)
    real = batch["attention_mask"].bool()
    with torch.no_grad():
        assert_same_output(*(model.eval()(**batch).logits[real] for model in (ours, stock)))


def test_mpnets_farthest_buckets():
    batch = labelled(MPNetForMaskedLM, ragged_batch((200, 3)))
    assert_same_step(*with_ours(tiny_stock(MPNetForMaskedLM, max_position_embeddings=202)), batch)


@pytest.mark.host
@pytest.mark.skipif(DEVICE.type != "cpu", reason="it reads the CPU's allocations")
def test_debertas_memory_grows_linearly_from_512_to_4096():
    sizes = {"position_buckets": 256, "max_relative_positions": 512, "num_hidden_layers": 1}
    ours = with_ours(tiny_stock(DebertaV2Model, **sizes))[1]

    def peak(length):
        ids = torch.randint(2, 90, (1, length))
        return footprint(lambda: ours(ids)[0].sum().backward()).extra_bytes

    assert 4 < peak(4096) / peak(512) < 8.5


@pytest.mark.parametrize("form", ["padded", "no mask", "packed"])
def test_esm_scales_each_text_by_its_own_share_of_masks(backend, form):
    (stock, ours), batch = with_ours(tiny_stock(EsmForMaskedLM)), ragged_batch((19, 5, 3, 12))
    batch["input_ids"][0, 1:12:2] = batch["input_ids"][1, 4] = batch["input_ids"][3, 0] = MASK_ID
    batch = without(batch, "attention_mask") if form == "no mask" else batch
    assert_same_step(stock, ours, batch, packed_form(batch) if form == "packed" else None)


def test_esm_reads_its_frequencies_from_the_checkpoint():
    stock = tiny_stock(EsmForMaskedLM)
    (frequencies,) = (buffer for name, buffer in stock.named_buffers() if name.endswith("inv_freq"))
    frequencies *= 1.3
    assert_same_step(*with_ours(stock), ragged_batch())


def test_a_pre_norm_layer_drops_its_feed_forward_output():
    stock = tiny_stock(EsmForMaskedLM)
    stock.esm.encoder.layer[0].output.dropout.p = 1.0
    assert_same_step(*with_ours(stock), ragged_batch())


def test_esmc_follows_each_layers_own_scale(backend):
    (stock, ours), batch = with_ours(tiny_stock(EsmcForMaskedLM)), without(ragged_batch(), "token_type_ids")
    for factor in (0.7, 1.0):  # A model of 36 layers has 1.
        for model in (stock, ours):
            model.esmc.layers[1].scaling_factor = factor
        assert_same_step(stock, ours, batch)


@pytest.mark.parametrize("kind", [EsmcForMaskedLM, EsmcForSequenceClassification], ids=named)
def test_esmc_keeps_chains_apart_with_stocks_code(kind):
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    chains = (torch.arange(19, device=DEVICE) > 3).long().expand(4, -1)
    with pytest.warns(UserWarning, match="sequence_id keeps a row's chains apart"):
        found = ours(**batch, sequence_id=chains).logits
    assert torch.equal(found, stock(**batch, sequence_id=chains).logits)
    assert not torch.allclose(found, stock(**batch).logits)


def test_esmcs_loss_for_tokens_is_in_fp32_whatever_its_weights():
    kind = transformers.EsmcForTokenClassification
    batch = labelled(kind, ragged_batch())
    with fast_path_only():
        assert [model(**batch).loss.dtype for model in with_ours(tiny_stock(kind).bfloat16())] == [torch.float32] * 2


def test_esmcs_chains_beside_positions_that_restart_or_beside_boundaries():
    stock, ours = with_ours(tiny_stock(EsmcForMaskedLM))
    ids, chains = torch.randint(2, 90, (1, 7), device=DEVICE), integers([[0, 0, 1, 1, 2, 2, 2]], torch.int64)
    call = {"input_ids": ids, "sequence_id": chains, "position_ids": integers([[0, 1, 2, 3, 0, 1, 2]], torch.int64)}
    expected = stock(**call).logits
    with pytest.warns(UserWarning, match="sequence_id"):
        assert torch.equal(ours(**call).logits, expected)
    assert_same_output(ours(**call, cu_seq_lens_q=integers([0, 4, 7]), max_length_q=4).logits, expected)


@needs_gte
def test_gte_drops_twice_in_its_feed_forward_block_with_masks_of_their_own(monkeypatch):
    stock, seen = tiny_stock(GteForMaskedLM), noted_dropouts(monkeypatch)
    for layer in stock.gte.layers:
        layer.mlp.dropout.p, layer.post_mlp_dropout.p = 0.2, 0.3
    with_ours(stock)[1](**ragged_batch())
    sites, rates = zip(*[(site, rate) for site, rate in seen if rate], strict=True)
    assert rates == (0.2, 0.3) * 2 and len(set(sites)) == 4

    first, second = stock.gte.layers
    first.mlp.dropout.p, first.post_mlp_dropout.p = 1.0, 0.0  # Only the last product's bias is left.
    second.mlp.dropout.p, second.post_mlp_dropout.p = 0.2, 1.0
    assert_same_step(*with_ours(stock), ragged_batch())


@pytest.mark.parametrize("pooling", ["bos", "mean", "late"])
@pytest.mark.parametrize("packed", [False, True])
def test_euroberts_pooling(pooling, packed):
    kind = EuroBertForSequenceClassification
    (stock, ours), batch = with_ours(tiny_stock(kind, classifier_pooling=pooling)), labelled(kind, ragged_batch())
    assert_same_step(stock, ours, batch, packed_form(batch, ["labels"]) if packed else None)


@pytest.mark.parametrize("kind", [NomicBertForMaskedLM, EuroBertForMaskedLM], ids=named)
def test_a_model_cut_short_by_its_config(kind):
    stock = tiny_stock(kind, num_hidden_layers=3)
    stock.config.num_hidden_layers = 2
    assert_same_step(*with_ours(stock), ragged_batch())


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        (DebertaV2ForMaskedLM, [0.2] + [0.3, 0.2, 0.2] * 2),
        (MPNetForMaskedLM, [0.2] + [0.3, 0.2, 0.2] * 2),
        (NomicBertForMaskedLM, [0.2] + [0.3, 0.2, 0.2] * 2),
        (JinaEmbeddingsV3ForMaskedLM, [0.2] + [0.3, 0.2, 0.2] * 2),
        (AlbertForMaskedLM, [0.2] + [0.3, 0.2, 0] * 2),  # One module runs twice, with sites of its own each time.
        (EsmForMaskedLM, [None] + [0.3, 0.2, 0.2] * 2),
    ],
    ids=named,
)
def test_each_dropout_has_stocks_rate(monkeypatch, kind, rates):
    seen = noted_dropouts(monkeypatch)
    with_ours(tiny_stock(kind, hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.3))[1](**ragged_batch())
    assert seen == [(site, rate) for site, rate in enumerate(rates) if rate is not None]


def test_deberta_drops_its_table_of_distances_in_each_layer():
    stock = tiny_stock(DebertaV2ForMaskedLM)
    stock.deberta.encoder.layer[1].attention.self.pos_dropout.p = 1.0
    assert_same_step(*with_ours(stock), ragged_batch())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "kind", [DebertaV2ForMaskedLM, EsmForMaskedLM, EuroBertForMaskedLM, EsmcForMaskedLM], ids=named
)
def test_gradient_checkpointing_meets_the_same_dropout(kind, reentrant):
    plain = with_ours(tiny_stock(kind, **dropout_rates(kind.config_class(), 0.2)))[1]
    checkpointed, batch, losses = copy.deepcopy(plain), ragged_batch(), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (checkpointed, plain):
        torch.manual_seed(1)
        with fast_path_only():
            losses.append(loss_after_backward(model, batch))
    assert_same_output(*losses)
    assert_same_gradients(checkpointed, plain)


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize("kind", MASKED_LMS, ids=named)
def test_adapters_on_some_of_a_layers_linear_modules(kind, every):
    """Each adapter cuts the layer's Function at another place. The weights around them train too."""
    stock = tiny_stock(kind)
    linears = [name for name, module in stock.base_model.named_modules() if type(module) is nn.Linear]
    targets = [name for name in linears if "contact_head" not in name][every - 1 :: every]
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), stock.base_model)
    stock, ours = with_ours(stock.requires_grad_())
    assert_same_step(stock, ours, labelled(kind, ragged_batch()))
    assert any("lora_A" in name for name in gradients(ours))


@pytest.mark.parametrize("kind", [DebertaV2ForMaskedLM, MPNetForMaskedLM], ids=named)
def test_frozen_position_tables_and_frozen_layers(kind):
    for trained in ("rel", "layer.1"):
        stock = tiny_stock(kind)
        for name, parameter in stock.named_parameters():
            parameter.requires_grad_(trained in name)
        assert_same_step(*with_ours(stock), labelled(kind, ragged_batch()))


def test_options_that_a_head_names_default_to_the_config():
    kind = DebertaV2ForSequenceClassification
    stock, ours = with_ours(tiny_stock(kind, output_hidden_states=True))
    batch = labelled(kind, ragged_batch())
    with fast_path_only():
        assert len(ours(**batch).hidden_states) == 3
    with pytest.warns(UserWarning, match="output_attentions"):
        found, expected = (model(**batch, output_attentions=True).attentions for model in (ours, stock))
    assert all(map(torch.equal, found, expected)) and len(found) == 2
