"""Updates in a few bits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from codistill.comm.compression import CHUNK, Compressor

BITS = st.sampled_from([1, 2, 4])


def normal(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def round_trip(compressor, values):
    payload = compressor.encode(values)
    assert payload.dtype == torch.uint8 and len(payload) == compressor.size(len(values))
    return compressor.decode(payload, len(values))


@given(BITS, st.floats(1e-4, 1), st.integers(1, 3 * CHUNK), st.integers(0, 99))
def test_each_chunks_largest_entries_arrive_with_their_signs(bits, density, count, seed):
    compressor, values = Compressor(bits, density), normal(count, seed)
    given_values = values.clone()
    decoded = round_trip(compressor, values)
    assert torch.equal(values, given_values)
    for sent, got in zip(values.split(CHUNK), decoded.split(CHUNK), strict=True):
        largest = sent.abs().argsort(descending=True)[: compressor.kept]
        assert set(got.nonzero().flatten().tolist()) <= set(largest.tolist())
        if len(sent) == CHUNK:
            assert torch.equal(got[largest].sign(), sent[largest].sign())
        assert len(got[largest].abs().unique()) <= 2 ** (bits - 1)
    assert (values - decoded).norm() < values.norm()  # Error feedback needs this to converge.


@pytest.mark.parametrize(("bits", "best"), [(1, 0.3634), (2, 0.1175), (4, 0.0095)])
def test_the_error_is_near_the_least_for_normal_values(bits, best):
    """The least is that of the Lloyd-Max quantiser."""
    values = normal(100 * CHUNK)
    assert (round_trip(Compressor(bits), values) - values).square().mean() < best * 1.05 + 0.003


@pytest.mark.parametrize("density", [1, 1 / 4, 1 / 32])
def test_the_bits_are_really_packed(density):
    positions = math.log2(math.comb(CHUNK, kept := int(density * CHUNK)))
    assert Compressor(2, density).size(CHUNK) * 8 <= 2 * kept + 1.25 * positions + 32


def test_values_that_are_not_finite_count_as_zero():
    values = torch.tensor([torch.nan, 1, torch.inf, -1, -torch.inf])
    assert round_trip(Compressor(2), values).tolist() == [0, 1, 0, -1, 0]
