import pytest
import reference
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from codistill import kd_loss
from codistill.losses import Divergence, LazyLogits, Sparse, Term, VocabShard, head_loss
from codistill.losses import logits as logits_module
from codistill.losses.sparse import sample, top_k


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
    own = LazyLogits(*inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logits_module, "CPU_CHUNK", chunk)
        targets = [LazyLogits(*other) for other in others]
        if sent:
            own.peek(logits_module.row_chunks(own)[0])
        terms = [Term.of_labels(labels), Term(targets, Divergence(0.7, temperature, reverse))]
        ours = head_loss(own, terms, 1 / rows).total

    expected = F.cross_entropy(F.linear(*inputs), labels)
    if peers:
        targets = [F.linear(*other) for other in others]
        expected += 0.7 * reference.divergence(F.linear(*inputs), targets, temperature, reverse)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * y, inputs) for y in (ours, expected)))


def test_a_retained_graph_gives_the_same_gradients_each_time():
    inputs, labels = leaves((4, 5), (11, 5), (11,)), torch.randint(11, (4,))
    loss = head_loss(LazyLogits(*inputs), [Term.of_labels(labels)], 1 / 4).total
    for _ in range(3):
        loss.backward(retain_graph=True)
    expected = torch.autograd.grad(3 * F.cross_entropy(F.linear(*inputs), labels), inputs)
    torch.testing.assert_close([leaf.grad for leaf in inputs], expected)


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
        logits = LazyLogits(hidden, weight, bias)
    assert len(logits.cast_weight) == 64
    ours = head_loss(logits, [Term.of_labels(labels)], 1 / 6).total
    expected = F.cross_entropy(F.linear(*inputs), labels)
    torch.testing.assert_close(ours, expected, atol=0.05, rtol=0)
    gradients = (torch.autograd.grad(y, inputs) for y in (ours, expected))
    torch.testing.assert_close(*gradients, atol=0.03, rtol=0)


def test_no_rows_give_zero_loss_and_zero_gradients():
    inputs = leaves((0, 5), (11, 5), (11,))
    labels = torch.zeros(0, dtype=torch.long)
    terms = [Term.of_labels(labels), Term([torch.zeros(0, 11)], Divergence())]
    loss = head_loss(LazyLogits(*inputs), terms, 1).total
    assert loss == 0 == kd_loss(torch.zeros(0, 3), torch.zeros(0, 3))
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_peers_broken_rows_teach_nothing(reverse):
    student, teacher = leaves((4, 7), (4, 7))
    teacher.data[0, 3], teacher.data[1, 5] = torch.nan, torch.inf
    divergence = Divergence(reverse=reverse, drop_broken_targets=True)
    ours = head_loss(student, [Term([teacher], divergence)], 1 / 2).total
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
    own, peer = (LazyLogits(*leaves((200, 4), (500, 4))) for _ in range(2))
    terms = [Term.of_labels(torch.randint(500, (200,))), Term([peer], Divergence())]
    with Sizes():
        head_loss(own, terms, 1).total.backward()
    assert max(sizes) == 10 * 500


def test_a_large_vocabulary_keeps_enough_rows_in_a_chunk_for_a_fast_product():
    chunks = logits_module.row_chunks(LazyLogits(torch.zeros(512, 1), torch.zeros(250_002, 1)))
    assert [chunk.stop - chunk.start for chunk in chunks] == [128] * 4


def test_logits_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\[2, 3\] but the teacher's are \[2, 4\]"):
        kd_loss(torch.zeros(2, 3), torch.zeros(2, 4))


@given(k=st.integers(1, 11), temperature=st.sampled_from([0.5, 1.0, 3.0]), peers=st.integers(1, 2))
def test_top_k_is_the_kl_with_the_tail_as_one_class(k, temperature, peers):
    torch.manual_seed(k)
    student, *teachers = leaves(*[(5, 12)] * (1 + peers))
    targets = [Sparse.of_top(*top_k(t.detach(), k, temperature, VocabShard())) for t in teachers]
    ours = head_loss(student, [Term(targets, Divergence(1, temperature))], 1 / 5).total
    expected = reference.top_k_divergence(student, teachers, temperature, k)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, student) for y in (ours, expected)))


@pytest.mark.parametrize(("k", "temperature"), [(1, 1.0), (4, 1.0), (16, 2.0)])
def test_the_sampled_loss_and_its_gradient_are_unbiased(k, temperature):
    """Each row is one trial. Means must lie within five standard errors, which top-k's do not."""
    torch.manual_seed(k)
    trials, divergence = 40_000, Divergence(1, temperature)
    student, teacher = (2 * torch.randn(1, 30, dtype=torch.float64) for _ in range(2))
    expected = reference.divergence(student.requires_grad_(), [teacher], temperature)
    (dense_gradient,) = torch.autograd.grad(expected, student)

    rows, offsets = teacher.expand(trials, -1), torch.rand(trials, dtype=torch.float64)
    draws = Sparse.of_draws(*sample(rows, k, temperature, VocabShard(), offsets))
    own = student.detach().repeat(trials, 1).requires_grad_()
    losses = torch.stack(
        [
            head_loss(own[part], [Term([draws[part]], divergence)], 1).total
            for part in torch.arange(trials).chunk(100)
        ]
    )
    (gradients,) = torch.autograd.grad(losses.sum(), own)
    error = 5 * gradients.std(0) / trials**0.5 + 1e-4
    assert ((gradients.mean(0) - dense_gradient[0]).abs() < error).all()
    assert (losses.mean() / 400 - expected).abs() < 5 * losses.std() / 400 / 10

    truncated = reference.top_k_divergence(student, [teacher], temperature, k)
    assert ((torch.autograd.grad(truncated, student)[0] - dense_gradient).abs() > error).any()


@pytest.mark.parametrize("payload", ["topk", "sampled"])
def test_broken_rows_of_a_compact_payload_teach_nothing(payload):
    student, teacher = leaves((3, 9), (3, 9))
    teacher = teacher.detach()
    teacher[0, 3] = torch.nan
    if payload == "topk":
        target = Sparse.of_top(*top_k(teacher, 4, 1, VocabShard()))
    else:
        target = Sparse.of_draws(*sample(teacher, 4, 1, VocabShard(), torch.rand(3).double()))
    loss = head_loss(student, [Term([target], Divergence(drop_broken_targets=True))], 1).total
    loss.backward()
    assert loss.isfinite() and not student.grad[0].any() and student.grad[1:].any(1).all()
