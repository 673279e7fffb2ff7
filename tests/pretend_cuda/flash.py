"""Variable-length flash attention as plain arithmetic, which refuses what the real kernel does.

Query, key and value are `[tokens, heads, size]`. The signatures are those of torch's operators.
"""

import torch

ANNOUNCEMENT = "flash attention ran"


def forward(
    query, key, value, offsets, key_offsets, longest, longest_key, dropout, causal, debug, **window
):
    check(query, key, value, offsets, longest)
    assert torch.equal(offsets, key_offsets) and longest == longest_key and not causal
    print(ANNOUNCEMENT, flush=True)
    seed = torch.randint(1 << 62, ()) if dropout else torch.tensor(0)
    q, k, v = heads_first(query, key, value)
    weights = attention_weights(q, k, offsets, **window)
    (context,) = tokens_first(query.dtype, weights * dropout_factors(weights, dropout, seed) @ v)
    logsumexp, unused, debug_mask = (torch.empty(0) for _ in range(3))
    return context, logsumexp, seed, unused, debug_mask


def backward(
    upstream, query, key, value, context, logsumexp, offsets, key_offsets, longest, longest_key,
    dropout, causal, seed, unused, **window,
):  # fmt: skip
    check(query, key, value, offsets, longest)
    assert upstream.dtype == query.dtype, "flash attention needs a gradient of the query's dtype"
    upstream, q, k, v = heads_first(upstream, query, key, value)
    weights = attention_weights(q, k, offsets, **window)
    factors = dropout_factors(weights, dropout, seed)
    d_weights = upstream @ v.mT * factors
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
    d_scores *= q.shape[-1] ** -0.5
    d_value = (weights * factors).mT @ upstream
    return tokens_first(query.dtype, d_scores @ k, d_scores.mT @ q, d_value)


def check(query, key, value, offsets, longest):
    size = query.shape[-1]
    needs = {
        "fp16 or bf16": query.dtype in (torch.float16, torch.bfloat16),
        "one dtype": query.dtype == key.dtype == value.dtype,
        "a contiguous last dimension": all(t.stride(-1) == 1 for t in (query, key, value)),
        "a head size that is a multiple of 8, up to 256": size % 8 == 0 and size <= 256,
        "int32 offsets": offsets.dtype == torch.int32,
        "contiguous offsets": offsets.is_contiguous(),
        "offsets that span the tokens": offsets[0] == 0 and offsets[-1] == len(query),
        "the length of the longest sequence": offsets.diff().max() <= longest,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise RuntimeError(f"flash attention needs {' and '.join(unmet)}")


def attention_weights(q, k, offsets, window_size_left=None, window_size_right=None):
    """`[heads, tokens, tokens]`, with zeros between sequences and beyond the window."""
    places = torch.arange(q.shape[1])
    sequences = torch.bucketize(places, offsets, right=True)
    seen = sequences[:, None] == sequences
    if window_size_left is not None:
        seen = seen.triu(-window_size_left)
    if window_size_right is not None:
        seen = seen.tril(window_size_right)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf).softmax(-1)


def dropout_factors(weights, rate, seed):
    """The backward pass draws them again from the forward pass's seed, as the real kernel does."""
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    return (draws >= rate) / (1 - rate)


def heads_first(*tensors):
    return tuple(tensor.float().transpose(0, 1) for tensor in tensors)


def tokens_first(dtype, *tensors):
    return tuple(tensor.transpose(0, 1).to(dtype).contiguous() for tensor in tensors)
