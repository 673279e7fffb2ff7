"""`kd_loss` and `fused_kd_loss` on vocabulary shards, against a dense fp64 reference."""

from itertools import product
from unittest import mock

import pytest
import reference
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from codistill import fused_kd_loss, kd_loss
from codistill.losses import kd, logits

CLASSES = 23
WIDTHS = {2: [15, 8], 3: [1, 20, 2], 4: [9, 0, 3, 11]}
MASKS = [None, torch.tensor([[1, 0, 1], [0, 0, 1]]), torch.zeros(2, 3, dtype=torch.bool)]
SETTINGS = list(product([1.0, 2.5], [False, True], MASKS))


class Collectives(TorchDispatchMode):
    """Records how many elements this rank gives to each."""

    def __enter__(self):
        self.sizes = []
        return super().__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace in ("c10d", "_c10d_functional"):
            self.sizes.append(args[1][0].numel() if "allgather" in str(function) else None)
        return function(*args, **kwargs or {})


def dense_loss(student, teacher, temperature, reverse, mask, columns=slice(None)):
    rows = torch.ones(student.shape[:-1], dtype=torch.bool) if mask is None else mask.bool()
    student, teacher = (t.double()[rows][:, columns] for t in (student, teacher))
    if not rows.any():
        return student.sum()
    return reference.divergence(student, [teacher], temperature, reverse)


def uneven_shards(rank, ranks):
    torch.manual_seed(0)
    kd._CPU_CHUNK = 20
    for (temperature, reverse, mask), dtype in product(SETTINGS, [torch.float32, torch.bfloat16]):
        student, teacher = (3 * torch.randn(2, 2, 3, CLASSES) + 50).to(dtype)
        student[..., 0] = teacher[..., 0] = -torch.inf  # On three ranks, one's whole shard.
        if mask is not None:
            teacher[0, 1] = student[1, 0] = torch.nan
        whole = student.double().requires_grad_()
        expected = dense_loss(whole, teacher, temperature, reverse, mask, slice(1, None))
        (3 * expected).backward()

        own, theirs = (t.split(WIDTHS[ranks], -1)[rank].clone() for t in (student, teacher))
        own.requires_grad_(), theirs.requires_grad_()
        options = {"temperature": temperature, "reverse": reverse, "mask": mask}
        with Collectives() as forward:
            loss = kd_loss(own, theirs, group=dist.group.WORLD, **options)
        with Collectives() as backward:
            (3 * loss).backward()
        rows = 6 if mask is None else int(mask.sum())
        assert (forward.sizes, backward.sizes) == ([3 * rows] * bool(rows), [])
        assert loss.dtype == torch.float32 and theirs.grad is None
        assert_close(loss.double(), expected, atol=1e-5, rtol=1e-4)
        gradient = whole.grad.split(WIDTHS[ranks], -1)[rank]
        assert_close(own.grad.double(), gradient, atol=1e-4, rtol=torch.finfo(dtype).eps + 1e-4)


def padded_and_dtensors(rank, ranks):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (ranks,))
    for (temperature, reverse, mask), real in product(SETTINGS, [CLASSES, 5]):
        student, teacher = torch.randn(2, 2, 3, 24, dtype=torch.float64)
        expected = dense_loss(
            student.requires_grad_(), teacher, temperature, reverse, mask, slice(real)
        )
        expected.backward()
        options = {"temperature": temperature, "reverse": reverse, "mask": mask}

        own, theirs = (t.detach().chunk(ranks, -1)[rank] for t in (student, teacher))
        own.requires_grad_()
        loss = kd_loss(own, theirs, group=dist.group.WORLD, vocab_size=real, **options)
        loss.backward()
        assert_close((loss, own.grad), (expected, student.grad.chunk(ranks, -1)[rank]))

        for placement in (Shard(2), Replicate()):
            own, theirs = (
                distribute_tensor(t.detach()[..., :real], mesh, [placement])
                for t in (student, teacher)
            )
            loss = kd_loss(own.requires_grad_(), theirs, **options)
            loss.backward()
            assert_close((loss, own.grad.full_tensor()), (expected, student.grad[..., :real]))
    by_rows = distribute_tensor(teacher, mesh, [Shard(0)])
    with pytest.raises(ValueError, match="sharded along the classes"):
        kd_loss(by_rows, by_rows)


def fused(rank, ranks):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (ranks,))
    logits.CPU_CHUNK = 2 * logits.NOMINAL_SHARD
    shapes = (2, 3, 4), (CLASSES, 4), (CLASSES,), (2, 3, 7), (CLASSES, 7), (CLASSES,)
    for (temperature, reverse, mask), as_dtensor in product(SETTINGS, [False, True]):
        whole = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
        expected = dense_loss(
            F.linear(*whole[:3]), F.linear(*whole[3:]), temperature, reverse, mask
        )
        expected.backward()

        def cut(tensor, as_dtensor=as_dtensor):
            if tensor.ndim == 3:
                return tensor.detach()
            if as_dtensor:
                return distribute_tensor(tensor.detach(), mesh, [Shard(0)])
            return tensor.detach().split(WIDTHS[ranks])[rank]

        parts = [cut(tensor).requires_grad_() for tensor in whole]
        loss = fused_kd_loss(
            *parts[:2],
            *parts[3:5],
            student_bias=parts[2],
            teacher_bias=parts[5],
            temperature=temperature,
            reverse=reverse,
            mask=mask,
            group=None if as_dtensor else dist.group.WORLD,
        )
        loss.backward()
        assert_close(loss, expected)
        for part, tensor in zip(parts[:3], whole, strict=False):
            gradients = part.grad, cut(tensor.grad)
            assert_close(*(getattr(g, "_local_tensor", g) for g in gradients))
        assert all(part.grad is None for part in parts[3:])


def all_forms(rank, ranks):
    for check in (uneven_shards, padded_and_dtensors, fused):
        check(rank, ranks)
    return "checked"


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.first_case
def test_values_and_gradients_match_the_dense_loss(ranks):
    assert on_ranks(ranks, all_forms, ranks) == ["checked"] * ranks


def test_the_fused_form_on_one_rank_with_padding():
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 5, requires_grad=True) for n in (40, 16))
    teacher = torch.randn(40, 3), torch.randn(16, 3)
    with mock.patch.object(logits, "CPU_CHUNK", 100):
        ours = fused_kd_loss(hidden, weight, *teacher, vocab_size=13, temperature=2)
    expected = dense_loss(hidden @ weight.T, F.linear(*teacher), 2, False, None, slice(13)).float()
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(y, (hidden, weight)) for y in (ours, expected)))
    with pytest.raises(ValueError, match=r"the teacher's hidden states are \[39, 3\]"):
        fused_kd_loss(hidden, weight, teacher[0][1:], teacher[1])
