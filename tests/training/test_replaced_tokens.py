"""`--objective rtd` beside a plain implementation on stock's models, and as a command."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from scipy import stats
from torch.nn.utils.rnn import pad_sequence

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.models.engine.detection import DetectionHead
from mlmfast.sampling.draws import draw, token_keys
from mlmfast.training import replaced_tokens
from mlmfast.training.ranks import Ranks
from mlmfast.training.step import GraphedStep, TrainingStep
from tests.helpers import corpora
from tests.helpers.corpora import metrics, weights
from tests.helpers.steps import SAMPLER, detection_loss, packed_batches
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    assert_same_gradients,
    assert_same_output,
    fast_path_only,
    tiny_stock,
)


def stock_parts(family):
    """A model, a generator and a head, with nothing shared yet."""
    generator = tiny_stock(getattr(transformers, f"{family}ForMaskedLM"), num_hidden_layers=1)
    if family == "Electra":
        return tiny_stock(transformers.ElectraForPreTraining), generator, None
    head = DetectionHead(48, 1e-7 if family == "DebertaV2" else None)
    for parameter in head.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return tiny_stock(getattr(transformers, f"{family}Model")), generator, head.to(DEVICE)


def ours_of(parts, is_packed=True):
    model, generator, head = copy.deepcopy(parts)
    return detection_loss(*(map(mlmfast.optimize, (model, generator)) if is_packed else (model, generator)), head)


@pytest.fixture
def draws(monkeypatch):
    noted = []

    def noting(logits, keys):
        noted.append(draw(logits, keys))
        return noted[-1]

    monkeypatch.setattr(replaced_tokens, "draw", noting)
    return noted


def plain_losses(model, generator, head, part, drawn, step=0):
    """On a padded batch, with stock's own losses where it has them."""
    lengths = part["cu_seqlens"].diff().tolist()
    ids = pad_sequence(part["input_ids"][0, : sum(lengths)].split(lengths), batch_first=True)
    mask = torch.arange(ids.shape[1], device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
    masked = SAMPLER(ids, mask, step=step)
    is_masked = masked.labels != -100
    generated = generator(masked.input_ids, attention_mask=mask, labels=masked.labels).loss
    corrupted = ids.masked_scatter(is_masked, drawn[: int(is_masked.sum())])
    if head is None:
        return generated, model(corrupted, attention_mask=mask, labels=(corrupted != ids).long()).loss
    states = model(corrupted, attention_mask=mask).last_hidden_state
    states = states if head.LayerNorm is None else head.LayerNorm(states + states[:, :1])
    logits = head.classifier(F.gelu(head.dense(states)))[..., 0]
    return generated, F.binary_cross_entropy_with_logits(logits[mask], (corrupted != ids)[mask].float())


def compare_with_stock(family, draws, is_packed=True):
    parts, part = stock_parts(family), packed_batches()[1][0]
    loss, stock = ours_of(parts, is_packed), detection_loss(*parts)
    terms = TrainingStep(loss, torch.optim.SGD(loss.parameters(), 0), Ranks(DEVICE), torch.float32)([part])
    generated, detected = plain_losses(*parts, part, torch.cat(draws))
    (generated + 50 * detected).backward()
    assert_same_output(terms, torch.stack([generated, detected]))
    assert_same_gradients(loss, stock)


@pytest.mark.parametrize("family", ["Electra", "DebertaV2", "ModernBert"])
def test_the_losses_and_gradients_are_a_plain_implementations(family, backend, draws):
    with fast_path_only():
        compare_with_stock(family, draws)


@pytest.mark.parametrize("family", ["Electra", "DebertaV2"])
def test_so_they_are_on_stocks_forward(family, draws):
    compare_with_stock(family, draws, is_packed=False)


@pytest.mark.host
def test_electra_shares_its_tables_with_the_generator():
    loss = ours_of(stock_parts("Electra"))
    ours, generators = loss.model.electra.embeddings, loss.generator.electra.embeddings
    for name in ("word_embeddings", "position_embeddings", "token_type_embeddings"):
        assert getattr(ours, name).weight is getattr(generators, name).weight
    assert loss.generator.generator_lm_head.weight is ours.word_embeddings.weight


@pytest.mark.host
def test_deberta_trains_a_difference_from_the_generators_table(draws):
    """As its paper has it: the table is `generator's.detach() + difference`, made anew for each forward pass."""
    parts, batches = stock_parts("DebertaV2"), [own[0] for own in packed_batches()]
    loss = ours_of(parts)
    step = TrainingStep(loss, torch.optim.SGD(loss.parameters(), 0.01, weight_decay=3), Ranks(DEVICE), torch.float32)
    model, generator, head = parts
    table, generators = (own.get_input_embeddings().weight for own in (model, generator))
    difference = torch.nn.Parameter((table - generators).detach())
    others = [own for module in parts for own in module.parameters() if own is not table]
    optimizer = torch.optim.SGD([difference, *others], 0.01, weight_decay=3)

    def summed(*args, **kwargs):
        tables = {"embeddings.word_embeddings.weight": generators.detach() + difference}
        return torch.func.functional_call(model, tables, args, kwargs)

    for number, part in enumerate(batches[:2]):
        draws.clear()
        step([part])
        generated, detected = plain_losses(summed, generator, head, part, torch.cat(draws), number)
        optimizer.zero_grad()
        (generated + 50 * detected).backward()
        optimizer.step()
    torch.testing.assert_close(loss.generator.get_input_embeddings().weight, generators)
    torch.testing.assert_close(loss.model.get_input_embeddings().weight, generators + difference)


@pytest.mark.parametrize("vocab_size", [1, 7, 9, 50])
def test_draws_follow_the_softmax(vocab_size):
    logits, numbers = torch.randn(vocab_size, device=DEVICE), torch.arange(20_000, device=DEVICE)
    drawn = draw(logits.expand(len(numbers), -1), token_keys(3, 5, numbers // 100, numbers % 100))
    counts, shares = drawn.bincount(minlength=vocab_size).cpu(), logits.double().softmax(0).cpu()
    assert len(counts) == vocab_size
    assert vocab_size == 1 or stats.chisquare(counts, shares * len(numbers)).pvalue > 1e-4


def test_a_draw_follows_the_seed_the_step_the_example_and_the_place_and_not_rounding():
    numbers, logits = torch.arange(2000, device=DEVICE), torch.randn(2000, 3000, device=DEVICE)
    usual = draw(logits, token_keys(0, 0, numbers, numbers))
    assert torch.equal(
        usual, draw(logits + 1e-6 * torch.randn_like(logits), token_keys(0, numbers[0], numbers, numbers))
    )
    for given in (
        (1, 0, numbers, numbers),
        (0, 1, numbers, numbers),
        (0, 0, numbers + 1, numbers),
        (0, 0, numbers, numbers + 1),
    ):
        assert (usual == draw(logits, token_keys(*given))).float().mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["DebertaV2", "ModernBert"])
def test_our_own_heads_and_the_difference_are_replayed_in_a_graph(family):
    parts, batches, losses = stock_parts(family), packed_batches(), []
    for is_graphed in (False, True):
        loss = ours_of(parts)
        optimizer = torch.optim.AdamW(loss.parameters(), 1e-3, fused=True, capturable=True)
        step = TrainingStep(loss, optimizer, Ranks(DEVICE), torch.bfloat16, clip=1.0)
        take = GraphedStep(step) if is_graphed else step
        losses.append([take(batch).tolist() for batch in batches])
    assert losses[0] == losses[1]


@pytest.mark.host
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_and_a_later_run_takes_up_the_generator_and_the_head(options, held_out, tmp_path, family):
    model = corpora.checkpoint(tmp_path / family, getattr(transformers, f"{family}ForMaskedLM"))
    options |= {"model": model, "objective": "rtd", "eval_data": held_out, "steps": 4}
    with fast_path_only():
        ended = mlmfast.train(**options)
    assert ended["loss"] == pytest.approx(ended["mlm_loss"] + 50 * ended["rtd_loss"])
    assert ended["rtd_loss"] < metrics(options["output"], "eval_rtd_loss")[0][1]
    for kind, folder in ((transformers.AutoModel, "."), (transformers.AutoModelForMaskedLM, "generator")):
        assert not kind.from_pretrained(options["output"] / folder, output_loading_info=True)[1]["missing_keys"]
    mlmfast.train(**options | {"model": options["output"], "output": tmp_path / "next", "steps": 1}, seed=1)
    assert metrics(tmp_path / "next", "eval_loss")[0][1] == pytest.approx(ended["loss"])


@pytest.mark.host
def test_deberta_v3s_published_head_is_taken_up(options, tmp_path, caplog):
    model = corpora.checkpoint(tmp_path / "v3", transformers.DebertaV2ForMaskedLM)
    head = {name: torch.zeros_like(own) for name, own in DetectionHead(48, 1e-7).state_dict().items()}
    published = weights(model) | {f"mask_predictions.{name}": own for name, own in head.items()}
    save_file(published, tmp_path / "v3/model.safetensors", {"format": "pt"})
    mlmfast.train(**options | {"model": model, "steps": 1}, objective="rtd")
    assert metrics(options["output"], "eval_rtd_loss")[0][1] == pytest.approx(math.log(2))
    assert set(load_file(options["output"] / "detection_head.safetensors")) == set(head)
    assert "lacks a head" not in caplog.text


@pytest.mark.host
def test_a_given_generator_is_used_if_it_fits(options, tmp_path):
    options |= {"objective": "rtd", "steps": 1}
    options["model"] = corpora.checkpoint(tmp_path / "electra", transformers.ElectraForPreTraining)

    def generator(name, **changes):
        return corpora.checkpoint(tmp_path / name, transformers.ElectraForMaskedLM, **changes)

    with pytest.raises(UsageError, match="to be shared they must have the model's"):
        mlmfast.train(**options, generator=generator("narrow", embedding_size=8))
    with pytest.raises(UsageError, match="its limit is 16 tokens"):
        mlmfast.train(**options, generator=generator("short", max_position_embeddings=16))
    other = generator("other")
    transformers.BertTokenizer({own: at for at, own in enumerate(corpora.VOCABULARY[::-1])}).save_pretrained(other)
    with pytest.raises(UsageError, match="its tokenizer has other tokens"):
        mlmfast.train(**options, generator=other)
    mlmfast.train(**options | {"lr": 0}, generator=generator("fitting", intermediate_size=24))
    name = "electra.encoder.layer.1.output.dense.weight"
    assert torch.equal(weights(options["output"] / "generator")[name], weights(tmp_path / "fitting")[name])
