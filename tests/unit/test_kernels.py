"""The fused CPU kernels, against their equations in fp64."""

import shutil
from pathlib import Path

import pytest
import reference
import torch
import torch.nn.functional as F
from conftest import CONFIGS
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_near, backward, padded_rows

from codistill import ops
from codistill.losses import Divergence, LazyLogits, Term, head_loss
from codistill.losses import logits as logits_module
from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import parse_config
from codistill.ops.cpu import kernels
from codistill.ops.cpu.attention import attend
from codistill.ops.cpu.dropout import keep_mask
from codistill.ops.cpu.ops import _Geglu
from codistill.ops.reference import Heads, rotary_table

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture
def called(monkeypatch):
    """The names of the kernels that have run."""
    names, run = set(), kernels.run
    monkeypatch.setattr(
        kernels, "run", lambda name, *rest, **how: names.add(name) or run(name, *rest, **how)
    )
    return names


def attention_by_its_equation(qkv, batch, dropout, window, theta):
    contexts, size = [], qkv.shape[-1]
    runs = qkv.split([count * length for count, length in batch.runs])
    for run, (count, length) in zip(runs, batch.runs, strict=True):
        query, key, value = run.unflatten(0, (count, length)).permute(2, 0, 3, 1, 4)
        places = torch.arange(length)
        if theta:
            angles = places[:, None] / theta ** (torch.arange(0, size, 2).double() / size)
            turns = torch.polar(torch.ones_like(angles), angles)
            turned = (torch.complex(*each.chunk(2, -1)) * turns for each in (query, key))
            query, key = (torch.cat((each.real, each.imag), -1) for each in turned)
        far = (places - places[:, None]).abs() > (length if window is None else window)
        weights = (query @ key.mT / size**0.5).masked_fill(far, -torch.inf).softmax(-1)
        if dropout:
            weights = weights * keep_mask(weights.shape, dropout) / (1 - dropout)
        contexts.append((weights @ value).transpose(1, 2).reshape(count * length, -1))
    return torch.cat(contexts)


@given(
    lengths=st.lists(st.sampled_from([1, 5, 16, 47, 64, 150]), min_size=1, max_size=4),
    size=st.sampled_from([2, 12, 32, 48, 64, 80]),
    dropout=st.sampled_from([0, 0.25]),
    window=st.sampled_from([None, 0, 3, 40]),
    theta=st.sampled_from([None, 100.0]),
    picked=st.sampled_from([None, 0, 3, 200]),
    threads=st.sampled_from([1, 3]),
)
def test_attention_matches_its_equation(lengths, size, dropout, window, theta, picked, threads):
    torch.manual_seed(size)
    batch = Batch.pack(*padded_rows(101, lengths))
    qkv = torch.randn(sum(lengths), 3, 2, size, requires_grad=True)
    keep = torch.arange(len(qkv)) if picked is None else torch.randint(len(qkv), (picked,))
    heads = Heads(2, window, dropout, theta and rotary_table(batch.max_length, size, theta, "cpu"))
    upstream = torch.randn(len(keep), 2 * size)
    torch.manual_seed(0)
    expected = attention_by_its_equation(qkv.double(), batch, dropout, window, theta)[keep].float()

    projected = qkv if picked is None else qkv[:, 1:].contiguous()
    queries = None if picked is None else (keep, qkv[keep, 0].flatten(1))
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        ours = attend(projected, heads, batch, queries)
        (gradient,) = torch.autograd.grad(ours, qkv, upstream)
    kernels.library().omp_set_num_threads(1)
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-5)
    (expected,) = torch.autograd.grad(expected, qkv, upstream)
    torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-5)


def test_a_nan_spreads_through_its_own_sequence_only():
    batch = Batch.pack(*padded_rows(101, (20, 7)))
    qkv = torch.randn(27, 3, 1, 4)
    qkv[18] = torch.nan
    context = attend(qkv.requires_grad_(), Heads(1), batch)
    context.sum().backward()
    for result in context, qkv.grad:
        assert result[:20].isnan().all() and result[20:].isfinite().all()


@given(
    classes=st.sampled_from([2, 16, 75]),
    biased=st.booleans(),
    peer=st.sampled_from([None, "forward", "reverse"]),
    spread=st.sampled_from([1, 10]),
    chunk=st.sampled_from([25, 1000]),
)
def test_the_loss_matches_autograd(classes, biased, peer, spread, chunk):
    torch.manual_seed(classes)
    shapes = [(7, 5), (classes, 5), (classes,)][: 2 + biased]
    own, other = ([spread**0.5 * torch.randn(shape) for shape in shapes] for _ in range(2))
    own, labels = [each.requires_grad_() for each in own], torch.randint(classes, (7,))
    logits, target = (F.linear(*(each.double() for each in side)) for side in (own, other))
    expected = 0.5 * F.cross_entropy(logits, labels)
    terms = [Term.of_labels(labels, 0.5)]
    if peer:
        expected += 0.7 * reference.divergence(logits, [target], 1, peer == "reverse")
        terms.append(Term([LazyLogits(*other)], Divergence(0.7, reverse=peer == "reverse")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logits_module, "CPU_CHUNK", chunk)
        ours = head_loss(LazyLogits(*own), terms, 1 / 7).total
    assert_near(ours, expected.float(), "loss", error=1e-5)
    for mine, right in zip(*(torch.autograd.grad(y, own) for y in (ours, expected)), strict=True):
        assert_near(mine, right, "gradient")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_broken_peer_teaches_nothing_and_a_broken_model_shows(reverse, fault, called):
    hidden, weight, labels = torch.randn(3, 4).requires_grad_(), torch.randn(9, 4), torch.arange(3)
    sound, broken = torch.zeros(9), torch.zeros(9).index_fill(0, torch.tensor(5), fault)

    def loss(own_bias, peer_bias):
        peer = LazyLogits(torch.randn(3, 4), weight, peer_bias)
        divergence = Divergence(reverse=reverse, drop_broken_targets=True)
        terms = [Term.of_labels(labels), Term([peer], divergence)]
        return head_loss(LazyLogits(hidden, weight, own_bias), terms, 1 / 3).total

    ours, expected = loss(sound, broken), F.cross_entropy(hidden @ weight.T, labels)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, hidden) for y in (ours, expected)))
    assert torch.autograd.grad(loss(broken, sound), hidden)[0].isnan().all()
    assert called == {"head_loss"}


def assert_only_rounded(function, *inputs):
    """From bf16, results and gradients must be those from fp32, rounded once."""
    found = []
    for dtype in torch.bfloat16, torch.float32:
        torch.manual_seed(0)
        given = [each.bfloat16().to(dtype).requires_grad_() for each in inputs]
        result = function(*given)
        upstream = torch.randn(result.shape).bfloat16().to(dtype)
        found.append([result, *torch.autograd.grad(result, given, upstream)])
    for half, full in zip(*found, strict=True):
        torch.testing.assert_close(half, full.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [6, 32, 80])
@pytest.mark.parametrize("rotary", [False, True])
def test_attention_in_bf16_rounds_only_its_results(size, rotary):
    batch = Batch.pack(*padded_rows(101, (70, 7)))
    turns = rotary_table(70, size, 100.0, "cpu") if rotary else None
    qkv = torch.randn(77, 3, 2, size)
    assert_only_rounded(lambda qkv: attend(qkv, Heads(2, 20, 0.25, turns), batch), qkv)


def test_geglu_in_bf16_rounds_only_its_results(called):
    x = torch.cat((torch.linspace(-9, 9, 1001), torch.tensor([torch.nan, torch.inf, 3e38])))
    assert_only_rounded(_Geglu.apply, x, torch.randn_like(x))
    assert called == {"geglu", "geglu_backward"}


@pytest.mark.parametrize("peer", [None, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_loss_in_bf16_matches_autograd(peer, threads, monkeypatch):
    torch.manual_seed(0)
    shapes, labels = [(150, 8), (75, 8), (75,)], torch.randint(75, (150,))
    own, other = ([torch.randn(shape) / 2 for shape in shapes] for _ in range(2))
    own = [each.requires_grad_() for each in own]
    expected, terms = F.cross_entropy(F.linear(*own), labels), [Term.of_labels(labels)]
    if peer:
        expected += reference.divergence(F.linear(*own), [F.linear(*other)], 1, False)
        with torch.autocast("cpu", enabled=peer == torch.bfloat16):
            terms.append(Term([LazyLogits(*other)], Divergence(reverse=False)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with torch.autocast("cpu"):
        ours = head_loss(LazyLogits(*own), terms, 1 / 150).total
    kernels.library().omp_set_num_threads(1)
    assert_near(ours, expected.float(), "loss", error=1e-3)
    for mine, right in zip(*(torch.autograd.grad(y, own) for y in (ours, expected)), strict=True):
        assert_near(mine, right, "gradient", error=2e-2)


def test_geglu_matches_its_equation(called):
    x = torch.linspace(-15, 15, 40_001, requires_grad=True)
    gate, upstream = torch.randn_like(x, requires_grad=True), torch.randn_like(x)
    ours, expected = _Geglu.apply(x, gate), (F.gelu(x.double()) * gate).float()
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=1e-6)
    gradients = (torch.autograd.grad(y, (x, gate), upstream) for y in (ours, expected))
    torch.testing.assert_close(*gradients, atol=3e-6, rtol=1e-6)
    assert called == {"geglu", "geglu_backward"}


@pytest.mark.parametrize("kind", ["classic", "modern"])
def test_a_machine_without_a_compiler_gets_the_same_results(kind, called, monkeypatch, caplog):
    """They include the dropout masks."""
    config = parse_config(CONFIGS[kind] | {"vocab_size": 101, "attention_dropout": 0.2}, "test")

    def gradients():
        torch.manual_seed(0)
        backward(model := build_model(config), Batch.pack(*padded_rows(101)))
        return {name: weight.grad for name, weight in model.named_parameters()}

    fused = gradients()
    assert called - {"geglu", "geglu_backward"} == {"attention", "head_loss"}
    called.clear()
    monkeypatch.setenv("CXX", f"absent-{kind}")
    monkeypatch.setattr(kernels, "library", kernels.library.__wrapped__)
    monkeypatch.setitem(ops._chosen, "cpu", ops.best_ops.__wrapped__(torch.device("cpu")))
    for name, plain in gradients().items():
        assert_near(fused[name], plain, name)
    assert not called and caplog.text.count(f"absent-{kind}") == 1


def test_a_library_that_is_cut_short_is_built_again(tmp_path, monkeypatch):
    assert kernels.library() is not None
    built = Path(kernels.library()._name)
    (damaged := tmp_path / "kernels" / built.name).parent.mkdir()
    damaged.write_bytes(built.read_bytes()[:5000])
    monkeypatch.setenv("CODISTILL_CACHE", str(tmp_path))
    assert kernels.library.__wrapped__()._name == str(damaged)
    assert damaged.stat().st_size == built.stat().st_size
