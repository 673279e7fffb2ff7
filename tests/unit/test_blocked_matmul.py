import pytest
import torch
import torch.nn.functional as F
from conftest import CONFIGS
from samples import backward, padded_rows

from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import parse_config
from codistill.ops.cpu.matmul import linear


@pytest.mark.parametrize("rows", [0, 1, 128, 129, 300])
@pytest.mark.parametrize("biased", [False, True])
def test_a_linear_layer_in_bf16_is_exact_on_small_integers(rows, biased):
    torch.manual_seed(rows)
    shapes = [(rows, 9), (5, 9), (5,)][: 2 + biased]
    inputs = [torch.randint(-1, 2, shape).float().requires_grad_() for shape in shapes]
    upstream = torch.randint(-1, 2, (5, rows)).T
    with torch.autocast("cpu"):
        ours = linear(*inputs)
    expected = F.linear(*inputs)
    assert ours.dtype == torch.bfloat16 and torch.equal(ours.float(), expected)
    gradients = (torch.autograd.grad(y, inputs, upstream.to(y.dtype)) for y in (ours, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["classic", "modern"])
def test_batches_of_nearly_one_size_multiply_the_same_shapes(kind):
    model = build_model(parse_config(CONFIGS[kind] | {"vocab_size": 101}, "test"))

    def shapes(lengths):
        with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu"):
            backward(model, Batch.pack(*padded_rows(101, lengths)))
        products = (event for event in profile.events() if "mm" in event.name)
        return {(event.name, str(event.input_shapes)) for event in products}

    first = shapes([20] * 7)
    assert len(first) > 5 and first == shapes([20] * 9 + [13])
