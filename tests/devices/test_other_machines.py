"""Machines that the tests do not have, by their dispatch: each stand-in refuses what the real one lacks."""

import runpy
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mlmfast
from mlmfast import devices
from mlmfast.kernels import native, products
from mlmfast.kernels.torch_backend import grouped_attention, packed_attention
from mlmfast.ops.backend import backend_name
from mlmfast.training import ranks
from tests.helpers import corpora
from tests.helpers.examples import phrases, tagged_file
from tests.helpers.heads import labelled
from tests.helpers.sentence_models import sentence_checkpoint
from tests.helpers.support import ROOT, WITH_OUR_TOOLS, assert_same_step, ragged_batch, tiny_stock, with_ours

pytestmark = pytest.mark.host
CARD = torch.device("cuda", 0)


class LikeAppleSilicon(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in ("segment_reduce", "nonzero_static"), f"MPS has no {name}"
        assert "dtype" not in operation._overloadname or name not in ("mm", "addmm"), "MPS has no out_dtype"
        result = operation(*args, **kwargs or {})
        dtypes = [own.dtype for own in tree_leaves(result) if isinstance(own, torch.Tensor)]
        assert torch.float64 not in dtypes, f"MPS has no float64, which {name} gives"
        return result


@pytest.fixture
def padded_lengths(monkeypatch):
    """Runs the torch backend as on an accelerator, where attention pads. Notes what it pads to, and the longest."""
    seen, groups_of = [], grouped_attention.groups_of

    def noting(*args, **kwargs):
        groups = groups_of(*args, **kwargs)
        seen.extend((group.size.keys, int(group.pieces[:, 3].max())) for group in groups)
        return groups

    monkeypatch.setenv("MLMFAST_BACKEND", "torch")
    monkeypatch.setattr(packed_attention, "pads", lambda heads: True)
    monkeypatch.setattr(grouped_attention, "groups_of", noting)
    return seen


def assert_padded_to_the_longest_alone(seen):
    assert seen and all(bound == longest for bound, longest in seen)


@pytest.mark.parametrize(("objective", "masking"), [("mlm", "word"), ("mlm+nsp", "token"), ("mlm+sbo", "span")])
def test_train_on_apple_silicon(objective, masking, tmp_path, padded_lengths):
    model, data = corpora.checkpoint(tmp_path / "model"), corpora.corpus(tmp_path / "a.txt", 8)
    options = {"steps": 2, "batch_tokens": 130, "objective": objective, "masking": masking, "dropout": 0.1}
    held_out = corpora.other_corpus(tmp_path)
    with LikeAppleSilicon():
        assert mlmfast.train(model, data, tmp_path / "out", eval_data=held_out, device="cpu", **options)["loss"] > 0
    assert_padded_to_the_longest_alone(padded_lengths)


@pytest.mark.parametrize("task", ["classify", "tag"])
def test_finetune_and_predict_on_apple_silicon(task, tmp_path, padded_lengths):
    rows = [{"text": " ".join(own), "label": own[0][0]} for own in phrases(20)]
    data = rows if task == "classify" else tagged_file(tmp_path / "a.conll", phrases(20))
    held_out = corpora.unseen(rows) if task == "classify" else tagged_file(tmp_path / "b.conll", [["ba", "nu"]])
    model, options = corpora.checkpoint(tmp_path / "model"), {"task": task, "steps": 2, "device": "cpu"}
    options |= {"class_weights": "balanced"} if task == "classify" else {}
    with LikeAppleSilicon():
        mlmfast.finetune(model, data, tmp_path / "out", eval_data=held_out, **options)
        assert mlmfast.predict(tmp_path / "out", rows, device="cpu")
    assert_padded_to_the_longest_alone(padded_lengths)


def test_the_encoder_on_apple_silicon(tmp_path, padded_lengths):
    texts, model = ["ba be bi", "bo"], corpora.checkpoint(tmp_path / "model")
    pooling = sentence_checkpoint(tmp_path / "pools", pooling_mode_max_tokens=True, pooling_mode_mean_tokens=True)
    with LikeAppleSilicon():
        encoder = mlmfast.Encoder.from_pretrained(model, device="cpu")
        assert len(encoder.score(texts)) == len(encoder.embed_words(texts)) == len(encoder.fill("[MASK] [MASK]")) == 2
        assert mlmfast.Encoder.from_pretrained(pooling, device="cpu").embed(texts).shape == (2, 96)
    assert_padded_to_the_longest_alone(padded_lengths)


@pytest.mark.parametrize(
    "name", ["ModernBertForSequenceClassification", "DebertaV2ForMaskedLM", "EsmForMaskedLM", "MPNetForMaskedLM"]
)
def test_models_on_apple_silicon(name, padded_lengths):
    kind = getattr(transformers, name)
    models = with_ours(tiny_stock(kind, **{"classifier_pooling": "mean"} if "Modern" in name else {}))
    batch = labelled(kind, ragged_batch())
    assert_same_step(*models, batch)
    with LikeAppleSilicon(), torch.autocast("cpu", torch.float16):
        models[1](**batch).loss.backward()


@pytest.fixture
def gpus(monkeypatch):
    """Pretends that these kinds are there. It notes each that a tensor is made on, and makes that on the CPU."""
    asked = []

    def zeros(size, device):
        if str(device) != "cpu":
            asked.append(device)
        return torch.zeros(size)

    def pretend(*kinds):
        for kind, module in {"cuda": torch.cuda, "mps": torch.backends.mps, "xpu": torch.xpu}.items():
            monkeypatch.setattr(module, "is_available", lambda kind=kind: kind in kinds)
        monkeypatch.setattr(devices, "torch", SimpleNamespace(**vars(torch) | {"zeros": zeros}))
        return asked

    return pretend


@pytest.mark.parametrize("kinds", [(), ("mps",), ("xpu",), ("mps", "xpu"), ("cuda", "mps", "xpu")], ids=str)
def test_auto_is_the_device_that_sentence_transformers_takes(kinds, gpus):
    from sentence_transformers.util import get_device_name

    gpus(*kinds)
    assert devices.best_device() == get_device_name().partition(":")[0] == (*kinds, "cpu")[0]


def test_every_way_in_takes_an_apple_gpu_but_in_int8(gpus, tmp_path, capsys):
    model, text = corpora.checkpoint(tmp_path / "model"), corpora.corpus(tmp_path / "a.txt", 3)
    rows, tuned = [{"text": "ba", "label": "a"}, {"text": "be", "label": "b"}], tmp_path / "tuned"
    asked = gpus("mps")
    mlmfast.train(model, text, tmp_path / "trained", steps=1, batch_tokens=64)
    mlmfast.finetune(model, rows, tuned, task="classify", steps=1)
    assert asked == ["mps"] * 2
    for precision, dtype, expected in (("fp32", None, ["mps"] * 4), ("int8", torch.int8, [])):
        asked.clear()
        mlmfast.Encoder.from_pretrained(model, dtype=dtype)
        mlmfast.predict(tuned, rows, precision=precision)
        corpora.command(capsys, "evaluate", model=model, data=text, precision=precision)
        corpora.command(capsys, "fill", "ba [MASK]", model=model, precision=precision)
        assert asked == expected


def test_several_ranks_on_a_mac_stay_on_the_cpu(gpus, tmp_path):
    asked = gpus("mps")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with ranks.joined("auto"):
            assert not asked
    finally:
        torch.distributed.destroy_process_group()


@pytest.fixture
def card_of(monkeypatch):
    def pretend(capability, hip=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)

    native.is_ampere_or_newer.cache_clear()
    yield pretend
    native.is_ampere_or_newer.cache_clear()


class NotingProducts(TorchDispatchMode):
    """It runs none, since some versions of torch cannot make these without data."""

    takes_out_dtype = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in ("mm", "addmm") and "dtype" in operation._overloadname:
            self.takes_out_dtype = True
            return args[0].float()
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("capability", "hip", "dtype", "has_out_dtype"),
    [
        ((7, 5), None, torch.bfloat16, False),
        ((7, 5), None, torch.float16, True),
        ((9, 4), "7.0", torch.float16, False),
        ((8, 0), None, torch.bfloat16, True),
    ],
    ids=["T4 in bf16", "T4 in fp16", "ROCm", "A100"],
)
def test_only_a_card_that_has_out_dtype_is_asked_for_it(card_of, capability, hip, dtype, has_out_dtype):
    card_of(capability, hip)
    with FakeTensorMode():
        factor, total = torch.empty(4, 4, dtype=dtype, device=CARD), torch.empty(4, 4, device=CARD)
        with NotingProducts() as noted:
            assert products.add_product_(total, factor, factor).dtype == torch.float32
    assert noted.takes_out_dtype == has_out_dtype
    assert backend_name(CARD, dtype) == ("triton" if capability == (8, 0) else "torch")


def test_a_steps_seed_reaches_the_host_where_the_torch_backend_draws(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch, "get_device_module", lambda device: SimpleNamespace(manual_seed=seeds.append))
    devices.seed_generators(CARD, 1234)
    assert seeds == [torch.initial_seed()] == [1234]


class OnACard(torch.Tensor):
    """It says that it is on a card, and its copy on the host is an ordinary tensor."""

    device = CARD
    __torch_function__ = torch._C._disabled_torch_function_impl

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_with_a_driver_older_than_nvcc_sampling_moves_to_the_host_with_one_warning(card_of, monkeypatch):
    def run_on_a_card(job, inputs, outputs, **numbers):
        monkeypatch.setattr(native, "run", run)
        inputs, outputs = (
            {name: None if own is None else own.as_subclass(OnACard) for name, own in arrays.items()}
            for arrays in (inputs, outputs)
        )
        run(job, inputs, outputs, **numbers)

    sampler, ids, run = mlmfast.MaskSampler(99, 1, [0]), torch.arange(99), native.run
    expected = sampler(ids, step=3).input_ids
    card_of((9, 0))
    monkeypatch.setattr(native, "device_obstacle", lambda index: "CUDA driver version is insufficient")
    native._warn_of_host_jobs.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            monkeypatch.setattr(native, "run", run_on_a_card)
            assert torch.equal(sampler(ids, step=3).input_ids, expected)
    (warning,) = caught
    assert "driver version is insufficient), so sampling and packing run on the host" in str(warning.message)
    assert not native.asserts_on(CARD)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a card")
def test_without_a_driver_the_module_gives_a_reason_and_does_not_raise():
    assert native.module().device_obstacle(0).startswith("CUDA: " if native.module().with_cuda else "it was built")


@pytest.mark.parametrize(
    ("nvcc", "expected"),
    [
        ("10.2", ""),
        ("11.7", "80"),
        ("11.8", "80-real;90"),
        ("12.6", "80-real;90"),
        ("12.10", "80-real;90-real;100-real;120"),
        ("13.0", "80-real;90-real;100-real;120"),
    ],
)
def test_each_nvcc_is_asked_only_for_cards_that_it_knows(nvcc, expected, tmp_path):
    script = tmp_path / "ask.cmake"
    module = ROOT / "cmake/cuda_architectures.cmake"
    script.write_text(f'include("{module}")\ncuda_architectures({nvcc} found)\nmessage(STATUS "[${{found}}]")\n')
    cmake = shutil.which("cmake", path=WITH_OUR_TOOLS)
    assert subprocess.check_output([cmake, "-P", script], text=True) == f"-- [{expected}]\n"


def test_on_windows_the_build_names_wsl(monkeypatch):
    import setuptools.command.build_ext  # noqa: F401 (It must not be the first to meet the other platform.)

    with monkeypatch.context() as patches, pytest.raises(SystemExit, match="Install it under WSL"):
        patches.setattr(sys, "platform", "win32")
        runpy.run_path(str(ROOT / "setup.py"))
