"""Every kind of kernel against the reference in fp64, by the cases that `codistill check` runs.

Without a GPU, Triton's kernels run in its interpreter, if it is installed and TRITON_INTERPRET=1.
"""

import dataclasses
import importlib
import os
from functools import partial

import pytest
import torch
from conftest import CONFIGS
from samples import padded_rows

from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import parse_config
from codistill.ops import best_ops, checks
from codistill.ops.cpu.ops import CpuOps, FusedCpuOps
from codistill.ops.cuda import inductor_ops
from codistill.ops.cuda.ops import CudaOps
from codistill.ops.reference import Heads, Ops
from codistill.spec.execution import Execution
from codistill.training.trial import STEP_TOLERANCE, Trial, random_rows, step_error

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
HAS_GPU, INTERPRETED = torch.cuda.is_available(), os.environ.get("TRITON_INTERPRET") == "1"


def kernels(name, dtype):
    """The kernels of that name, and their device."""
    if name == "triton" and (HAS_GPU or (INTERPRETED and dtype == torch.float32)):
        found = importlib.import_module("codistill.ops.cuda.triton_ops").TritonOps()
        return found, GPU if HAS_GPU else CPU
    if name in ("triton", "cuda"):
        return (CudaOps(), GPU) if HAS_GPU else pytest.skip("needs a GPU")
    if name == "fused" and not isinstance(best_ops(CPU), FusedCpuOps):
        pytest.skip("needs a C++ compiler")
    return {"reference": Ops, "cpu": CpuOps, "fused": FusedCpuOps}[name](), CPU


NAMES = ["reference", "cpu", "fused", "cuda", "triton"]


@pytest.mark.parametrize("dtype", checks.TOLERANCES, ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", checks.CASES)
def test_a_kernel_agrees_with_the_reference(case, name, dtype):
    assert checks.error_of(case, *kernels(name, dtype), dtype) <= checks.TOLERANCES[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["attention, rotary in a window", "residual and norm", "GeGLU"])
def test_the_compilers_kernels_agree_with_the_reference(case):
    device, dtype = (GPU, torch.bfloat16) if HAS_GPU else (CPU, torch.float32)
    assert (
        checks.error_of(case, inductor_ops.InductorOps(), device, dtype) <= checks.TOLERANCES[dtype]
    )


@pytest.mark.first_case
@pytest.mark.parametrize("kind", ["modern", "classic"])
def test_no_later_batch_or_peer_is_compiled_for(kind, monkeypatch):
    """The trial at the start of a job and its first step compile all that it will need."""
    graphs = []
    backend = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", backend)
    monkeypatch.setattr("codistill.ops._chosen", {})
    importlib.reload(inductor_ops)
    config = parse_config(CONFIGS[kind] | {"vocab_size": 101}, "test")
    assert step_error(config, CPU, "bf16", Execution(compiled=True), tokens=0) < STEP_TOLERANCE
    config = dataclasses.replace(config, num_hidden_layers=5)
    trial, peer = Trial(build_model(config), CPU, "bf16"), build_model(config).requires_grad_(False)
    trial.module.step(trial.batch(random_rows(0, 4, 40, 101)), 0.01)
    assert 0 < (compiled := len(graphs)) <= 6
    for size, length in (3, 21), (8, 16), (1, 9):
        trial.module.step(batch := trial.batch(random_rows(0, size, length, 101, 0.1)), 0.01)
        with torch.no_grad(), torch.autocast("cpu"):
            peer.eval()(batch.micro_batches[0])
    assert len(graphs) == compiled
    torch.compiler.reset()
    importlib.reload(inductor_ops)


def test_a_wrong_kernel_is_noticed():
    class Wrong(Ops):
        def attend(self, qkv, heads, sequences):
            return super().attend(qkv, heads._replace(window=heads.window + 1), sequences)

    error = checks.error_of("attention, rotary in a window", Wrong(), CPU, torch.bfloat16)
    assert error > checks.TOLERANCES[torch.bfloat16]


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("name", ["reference", "cpu", "cuda", "triton"])
def test_attention_drops_at_its_rate_and_alike_in_both_passes(name, window):
    """With one-hot values, the context is the attention weights themselves."""
    ops, device = kernels(name, torch.float32)
    batch = Batch.pack(*padded_rows(101, (64, 64, 41, 9))).to(device)
    torch.manual_seed(0)
    qkv = 0.3 * torch.randn(178, 3, 4, 64, device=device)
    qkv[:, 2] = torch.eye(64, device=device)[batch.positions, None]
    qkv = (qkv.half() if name == "cuda" else qkv).requires_grad_()
    whole, dropped = (ops.attend(qkv, Heads(4, window, rate), batch) for rate in (0, 0.25))
    assert (dropped[whole > 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    upstream = torch.randn_like(whole)
    (ours,) = torch.autograd.grad(dropped, qkv, upstream)
    (expected,) = torch.autograd.grad(whole, qkv, upstream * (dropped > 0) / 0.75)
    torch.testing.assert_close(dropped, whole * (dropped > 0) / 0.75, atol=2e-3, rtol=0.01)
    torch.testing.assert_close(ours[:, :2], expected[:, :2], atol=2e-3, rtol=0.01)
    # The values are one-hot, so their gradient shows the masks of the backward pass by itself.
    torch.testing.assert_close(
        (ours * qkv)[:, 2].sum(), (upstream * dropped).sum(), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("name", ["reference", "cpu", "triton"])
def test_the_residuals_dropout_is_independent_and_alike_in_both_passes(name):
    ops, device = kernels(name, torch.float32)
    torch.manual_seed(0)
    update = torch.ones(2000, 128, device=device, requires_grad=True)
    norm = torch.nn.LayerNorm(128, device=device)
    total, normed = ops.add_norm(torch.zeros_like(update), update, norm, 0.1)
    (total.sum() + 0 * normed.sum()).backward()
    torch.testing.assert_close(update.grad, total)
    dropped = (total == 0).float()
    assert dropped.mean().item() == pytest.approx(0.1, abs=0.003)
    assert (dropped.T.corrcoef() - torch.eye(128, device=device)).abs().max() < 0.13
    assert dropped.mean(1).std().item() == pytest.approx((0.09 / 128) ** 0.5, rel=0.1)
