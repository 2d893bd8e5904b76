"""All the options of pre-training together: through a kill, over ranks and machines, and with less memory."""

import copy
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.settings import Optimizer
from mlmfast.training.optimizer import make_optimizer, set_learning_rate
from mlmfast.training.ranks import Ranks
from mlmfast.training.recipes import Recipe
from mlmfast.training.step import TrainingStep
from tests.helpers import corpora
from tests.helpers.corpora import metrics, weights
from tests.helpers.runs import KILLER, assert_same_run, stopped_at
from tests.helpers.support import DEVICE, ROOT, fast_path_only, tiny_stock

# Two network namespaces, joined by a cable. In each, the folder of the other is hidden under an empty one.
TWO_MACHINES = """
set -e
mount -t tmpfs none /run
ip link add cable0 type veth peer name cable1
for rank in 0 1; do
    ip netns add machine$rank
    ip link set cable$rank netns machine$rank
    ip -n machine$rank address add 10.9.0.$((rank + 1))/24 dev cable$rank
    ip -n machine$rank link set cable$rank up
    ip -n machine$rank link set lo up
done
export WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=10.9.0.1 MASTER_PORT=29500 MLMFAST_CACHE=cache
for rank in 0 1; do
    RANK=$rank GLOO_SOCKET_IFNAME=cable$rank ip netns exec machine$rank \\
        sh -c 'mount -t tmpfs none machine$((1 - RANK)) && cd machine$RANK && exec "$@"' sh "$@" &
    started="$started $!"
done
for process in $started; do wait $process; done
"""


@pytest.fixture
def everything(options, tmp_path):
    """With paths from `tmp_path`."""
    corpora.corpus(tmp_path / "b.txt", 60, seed=7)
    model = {"model": None, "from_scratch": True, "size": "tiny", "vocab_size": 300, "config": ["num_hidden_layers=2"]}
    recipe = {"optimizer": "muon", "betas": "0.8,0.9", "decay": 3, "warmup": 2, "steps": 10, "log_every": 1}
    data = {"data": ["a.txt", "b.txt"], "data_weights": "2,1", "mask_shares": "1,0,0", "objective": "rtd"}
    return options | model | recipe | data | {"output": "out"}


def on_two_machines(folder, *arguments):
    enter = ["unshare", "--user", "--map-root-user", "--net", "--mount", "sh", "-c", TWO_MACHINES, "sh"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*enter, "true"], cwd=folder).returncode:
        pytest.skip("needs network namespaces")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [*enter, sys.executable, "-m", "mlmfast", *arguments], cwd=folder, env=environment, check=True, timeout=600
    )


def assert_close_losses(ours, expected, names):
    for name in names:
        assert dict(metrics(ours, name)) == pytest.approx(dict(metrics(expected, name)), rel=1e-4), name
        assert metrics(ours, name)


@pytest.mark.host
def test_every_option_survives_a_kill_in_the_middle_of_a_save(everything, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    everything |= {"save_every": 2, "dropout": 0.1, "gradient_checkpointing": True, "report_to": "tensorboard"}
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(
        [sys.executable, "-c", KILLER, *corpora.arguments("train", **everything)], env=os.environ | threads
    )
    assert killed.returncode == -signal.SIGKILL
    stopped_at(monkeypatch, 10, mlmfast.train, **everything, resume=True)
    assert mlmfast.train(**everything, resume=True) == mlmfast.train(**everything | {"output": "whole"})
    assert_same_run("out", "whole")
    torch.testing.assert_close(weights("out/generator"), weights("whole/generator"), atol=0, rtol=0)


@pytest.mark.host
@pytest.mark.slow
def test_two_machines_with_no_shared_folder_and_a_sharded_state_equal_one(everything, tmp_path, monkeypatch):
    """One rank begins the run, two lengthen it, and one lengthens it again from the state that they gathered."""
    everything |= {"device": "cpu"}
    for rank in "01":
        (tmp_path / f"machine{rank}").mkdir()
        for name in everything["data"]:
            shutil.copy(tmp_path / name, tmp_path / f"machine{rank}")
    monkeypatch.chdir(tmp_path / "machine0")
    mlmfast.train(**everything | {"steps": 5})
    less_memory = {"shard_optimizer": True, "gradient_checkpointing": True, "micro_batch_tokens": 30}
    on_two_machines(tmp_path, *corpora.arguments("train", **everything, **less_memory, resume=True))
    assert json.loads((tmp_path / "machine0/out/run.json").read_text())["results"]["step"] == 10
    assert sorted(os.listdir(tmp_path / "machine1")) == ["a.txt", "b.txt", "cache"]
    mlmfast.train(**everything | {"steps": 12}, resume=True)
    mlmfast.train(**everything | {"steps": 12, "output": "whole"})
    assert_close_losses("out", "whole", ["mlm_loss", "rtd_loss", "grad_norm", "eval_loss", "eval_source_2_loss"])


@pytest.mark.host
@pytest.mark.slow
def test_finetuning_resumes_on_two_machines(options, tmp_path, monkeypatch):
    rows = "".join(f"{first} {second} .,{first}\n" for first in ("ba", "ko") for second in corpora.STEMS)
    for rank in "01":
        (tmp_path / f"machine{rank}").mkdir()
        (tmp_path / f"machine{rank}/a.csv").write_text(f"text,label\n{rows}")
    monkeypatch.chdir(tmp_path / "machine0")
    given = {"model": options["model"], "data": "a.csv", "task": "classify", "dropout": 0, "lr": 3e-3, "steps": 20}
    given |= {"output": "out", "save_every": 5, "log_every": 1, "device": "cpu", "precision": "fp32", "batch_size": 8}
    stopped_at(monkeypatch, 7, mlmfast.finetune, **given)
    on_two_machines(tmp_path, *corpora.arguments("finetune", **given, shard_optimizer=True, resume=True))
    mlmfast.finetune(**given | {"output": "whole"})
    assert dict(metrics("out")) == pytest.approx(dict(metrics("whole")), abs=1e-4)


@pytest.mark.parametrize("kind", list(Optimizer))
def test_a_sharded_optimiser_takes_the_plain_ones_steps_on_this_device(kind):
    """In a group of one process, which is all that the emulated card can join."""
    models = [tiny_stock(transformers.ModernBertForMaskedLM)]
    models.append(copy.deepcopy(models[0]))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for model, is_sharded in zip(models, (False, True), strict=True):
            optimizer = make_optimizer(
                model, Recipe(1.0, kind), 0.01, Ranks(DEVICE, count=2), torch.float32, is_sharded
            )
            assert hasattr(optimizer, "consolidate_state_dict") is is_sharded
            for rate in (1e-2, 3e-3):
                set_learning_rate(optimizer, rate)
                for parameter in model.parameters():
                    parameter.grad = parameter.detach().sin()
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert all(map(torch.equal, *(model.parameters() for model in models)))


def test_recomputed_activations_are_not_kept_and_change_nothing(options, tmp_path, monkeypatch):
    saved, take = [], TrainingStep.__call__

    def counting(step, parts):
        with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own.nbytes) or own, lambda own: own):
            return take(step, parts)

    monkeypatch.setattr(TrainingStep, "__call__", counting)
    mlmfast.train(**options | {"output": tmp_path / "whole"}, graph=False)
    whole = sum(saved)
    saved.clear()
    with fast_path_only():
        mlmfast.train(**options, gradient_checkpointing=True, graph=False)
    assert_same_run(options["output"], tmp_path / "whole")
    assert sum(saved) < whole / 2


@pytest.mark.host
def test_a_family_that_cannot_recompute_says_so(options, tmp_path):
    model = corpora.checkpoint(tmp_path / "albert", transformers.AlbertForMaskedLM)
    with pytest.raises(UsageError, match="transformers has no --gradient-checkpointing for albert"):
        mlmfast.train(**options | {"model": model}, gradient_checkpointing=True)
