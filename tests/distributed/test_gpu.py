"""What only a GPU can show. Every other test's jobs also train on one, where there is one."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from conftest import CONFIGS, prepare
from harness import Ranks, assert_same_run, rows
from samples import backward, padded_rows

import codistill
from codistill.distributed import rendezvous
from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import parse_config
from codistill.ops.replay import Replayed
from codistill.optim.precision import autocast
from codistill.training.loop import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("kind", ["exact", "modern"])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.01)])
def test_gradients_agree_with_the_cpu(kind, precision, error):
    torch.manual_seed(0)
    model = build_model(parse_config(CONFIGS[kind] | {"vocab_size": 101}, "test"))
    batch = Batch.pack(*padded_rows(101))
    backward(model, batch)
    expected = {n: w.grad.clone() for n, w in model.named_parameters() if "key.bias" not in n}
    model.zero_grad()
    with autocast(GPU, precision):
        backward(model.to(GPU), batch.to(GPU))
    for name, gradient in expected.items():
        ours = model.get_parameter(name).grad.cpu()
        assert (ours - gradient).norm() < error * gradient.norm(), name


def forbid_syncs(rank):
    """Only the capture of a new shape may wait."""

    def capture(self, *arguments, inner=Replayed._capture):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")
        recording = inner(self, *arguments)
        torch.cuda.set_sync_debug_mode(mode)
        return recording

    def step(self, rate, inner=Trainer._step):
        torch.cuda.set_sync_debug_mode("error" if self.state.step >= 2 else "default")
        inner(self, rate)
        torch.cuda.set_sync_debug_mode("default")

    Trainer._step, Replayed._capture = step, capture


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"precision": "bf16", "gradient_accumulation_steps": 2, "num_workers": 1}),
        (1, {"precision": "fp16", "optimizer": "adam", "init_loss_scale": 8}),
        (1, {"precision": "fp32", "tf32": True, "checkpoint_activations": True}),
        (1, {"precision": "bf16", "compile": True, "checkpoint_activations": True}),
        (1, {"precision": "fp16", "compile": True, "optimizer": "muon", "init_loss_scale": 8}),
        (1, {"precision": "fp32", "compile": True, "ema_decay": 0.9}),
        (2, {"precision": "bf16", "online_distillation": "overlap", "swap_delay": 1}),
    ],
)
def test_the_host_never_waits_inside_a_step(train, run, ranks, options):
    job = train(ranks, hook=forbid_syncs, max_steps=20, **options).succeeds(patience=400)
    assert "on cuda" in job.output
    assert rows(run)[-1]["mlm_loss"] < rows(run)[0]["mlm_loss"]


@pytest.mark.parametrize("asked", [None, True])
def test_a_compiled_run_follows_the_eager_one(train, run, tmp_path, assets, asked):
    how = {"tokenizer": assets / "phase1", "shard_format": "tokens", "max_seq_length": 32}
    data = prepare(assets / "text.txt", output_dir=tmp_path / "data", **how)
    options = {"input_file": data, "config_file": assets / "modern.json"}
    options |= {"precision": "bf16", "max_steps": 50}
    train(output_dir=tmp_path / "plain", no_compile=True, **options).succeeds()
    job = train(compile=asked, **options).succeeds(patience=400)
    assert ", compiled" in job.output and ("replayed" in job.output) == bool(asked)
    ours, plain = ([row["loss"] for row in rows(each)] for each in (run, tmp_path / "plain"))
    assert ours == pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("how", ["deterministic", "compile"])
def test_a_run_of_long_sequences_resumes_bit_for_bit(train, run, tmp_path, assets, how):
    """By default, torch's flash attention adds up the gradients of long rows in any order."""
    (text := tmp_path / "long.txt").write_text(
        (assets / "text.txt").read_text().replace("\n\n", "\n") * 8
    )
    data = prepare(text, output_dir=tmp_path / "data", vocab_size=101, max_seq_length=512)
    config = CONFIGS["classic"] | {"hidden_size": 128, "max_position_embeddings": 512}
    (model := tmp_path / "model.json").write_text(json.dumps(config))
    options = {"input_file": data, "config_file": model, "precision": "bf16", how: True}
    options |= {"online_distillation": "overlap", "distillation_steps": 2}
    whole = train(2, output_dir=tmp_path / "whole", **options)
    train(2, steps_this_run=3, **options).succeeds()
    train(2, **options).succeeds()
    whole.succeeds()
    assert_same_run(run, tmp_path / "whole")


def as_if_on_separate_hosts(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts joined by a socket."""
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    rendezvous._device_names = lambda: [f"gpu-{rank}"]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, {"online_distillation": "original", "distillation_steps": 2, "diloco_steps": 3}),
        (4, {"online_distillation": "overlap", "distillation_steps": 2, "fsdp": True}),
        (4, {"online_distillation": "logit", "optimizer": "muon", "compile": True}),
        (4, {"tensor_parallel": "all", "tensor_parallel_size": 2, "num_teams": 2, "compile": True}),
        (4, {"online_distillation": "logit", "logit_payload": "topk", "tensor_parallel_size": 2}),
    ],
    ids=["ddp", "fsdp", "replayed", "split-layers-compiled", "tensor-parallel"],
)
def test_teams_on_the_gpu_follow_those_on_cpus(
    train, run, tmp_path, assets, backend, ranks, options
):
    options = options | {"config_file": assets / "exact.json"}
    on_cpus = train(ranks, hook=hide_gpus, output_dir=tmp_path / "cpu", **options)
    job = train(ranks, hook=as_if_on_separate_hosts if backend == "nccl" else None, **options)
    assert ("talk over Gloo" in job.succeeds().output) == (backend == "gloo")
    assert "on cpu" in on_cpus.succeeds().output and "on cuda" in job.output
    for team in (0, 1):
        ours, theirs = ([row["loss"] for row in rows(r, team)] for r in (run, tmp_path / "cpu"))
        assert ours == pytest.approx(theirs, rel=1e-3)


def hide_gpus(rank):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def sum_on_both_backends(rank):
    teams = codistill.split(1)
    assert "nccl" in dist.get_backend_config(teams.dp_group)
    tensors = [torch.ones(3), torch.ones(3, device=GPU)]
    codistill.flat_dist_call(tensors, dist.all_reduce, group=teams.dp_group)
    assert [tensor.sum().item() for tensor in tensors] == [3, 3]
    dist.destroy_process_group()


def test_a_teams_groups_take_host_and_device_tensors():
    Ranks(1, sum_on_both_backends).succeeds()
