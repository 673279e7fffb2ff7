import pytest
import reference
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from codistill import kd_loss
from codistill.losses import Divergence, Projection, head_loss
from codistill.losses import logits as logits_module


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@given(
    rows=st.integers(1, 9),
    peers=st.integers(0, 3),
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
    reverse=st.booleans(),
    chunk=st.sampled_from([1, 30, 1000]),
    sent=st.booleans(),
)
def test_the_fused_pass_matches_autograd(rows, peers, temperature, reverse, chunk, sent):
    torch.manual_seed(rows)
    inputs = leaves((rows, 5), (11, 5), (11,))
    labels = torch.randint(11, (rows,))
    others = [leaves((rows, 3), (11, 3)) for _ in range(peers)]
    own = Projection(*inputs)
    if sent:
        own.whole()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logits_module, "CPU_CHUNK", chunk)
        targets = [Projection(*other) for other in others]
        ours = head_loss(
            own, labels, targets, Divergence(0.7, temperature, reverse), 1 / rows
        ).total

    expected = F.cross_entropy(F.linear(*inputs), labels)
    if peers:
        targets = [F.linear(*other) for other in others]
        expected += 0.7 * reference.divergence(F.linear(*inputs), targets, temperature, reverse)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * y, inputs) for y in (ours, expected)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_columns_at_minus_infinity_take_no_part(reverse, temperature):
    student, teacher = leaves((2, 3, 7), (2, 3, 7), dtype=torch.float32)
    padded = (F.pad(logits, (0, 4), value=-torch.inf) for logits in (student, teacher))
    ours = kd_loss(*padded, temperature=temperature, reverse=reverse)
    expected = reference.divergence(student, [teacher], temperature, reverse)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, student) for y in (ours, expected)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_padded_vocabulary_gets_no_probability(dtype):
    torch.manual_seed(0)
    hidden, weight, bias = inputs = leaves((6, 8), (11, 8), (11,), dtype=torch.float32)
    bias.data -= 8  # The padding's zeros would take nearly all the probability.
    labels = torch.randint(11, (6,))
    with torch.autocast("cpu", dtype):
        logits = Projection(hidden, weight, bias)
    assert len(logits.cast_weight) == 64
    ours = head_loss(logits, labels, [], Divergence(), 1 / 6).total
    expected = F.cross_entropy(F.linear(*inputs), labels)
    torch.testing.assert_close(ours, expected, atol=0.05, rtol=0)
    gradients = (torch.autograd.grad(y, inputs) for y in (ours, expected))
    torch.testing.assert_close(*gradients, atol=0.03, rtol=0)


def test_no_rows_give_zero_loss_and_zero_gradients():
    inputs = leaves((0, 5), (11, 5), (11,))
    labels = torch.zeros(0, dtype=torch.long)
    loss = head_loss(Projection(*inputs), labels, [torch.zeros(0, 11)], Divergence(), 1).total
    assert loss == 0 == kd_loss(torch.zeros(0, 3), torch.zeros(0, 3))
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_peers_broken_rows_teach_nothing(reverse):
    student, teacher = leaves((4, 7), (4, 7))
    teacher.data[0, 3], teacher.data[1, 5] = torch.nan, torch.inf
    divergence = Divergence(reverse=reverse, drop_broken_targets=True)
    ours = head_loss(student, None, [teacher], divergence, 1 / 2).total
    expected = reference.divergence(student[2:], [teacher[2:]], reverse=reverse)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, student) for y in (ours, expected)))


def test_the_logits_are_never_whole(monkeypatch):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(logits_module, "CPU_CHUNK", 10 * 500)
    own, peer = (Projection(*leaves((200, 4), (500, 4))) for _ in range(2))
    with Sizes():
        head_loss(own, torch.randint(500, (200,)), [peer], Divergence(), 1).total.backward()
    assert max(sizes) == 10 * 500


def test_logits_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\[2, 3\] but the teacher's are \[2, 4\]"):
        kd_loss(torch.zeros(2, 3), torch.zeros(2, 4))
