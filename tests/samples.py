"""Small inputs that several test files use."""

import h5py
import numpy as np
import torch
from torch import nn

from codistill.data.loader import Samples
from codistill.data.rows import Rows
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, find_shards
from codistill.losses import Term, head_loss


def padded_rows(vocab_size, lengths=(20, 20, 13, 4)):
    rng = np.random.default_rng(0)
    lengths = np.array(lengths)
    columns = np.arange(lengths.max() + 3)
    real = columns < lengths[:, None]
    tokens = rng.integers(5, vocab_size // 2, real.shape) * real
    masked = real & (columns % 5 == 2)
    labels = np.where(masked, rng.integers(5, vocab_size // 2, real.shape), -1)
    segments = (real & (columns > lengths[:, None] // 2)).astype(int)
    return Rows(tokens, segments, lengths, labels, rng.integers(0, 2, len(lengths)))


def backward(model, batch):
    outputs = model(batch)
    loss = sum(
        head_loss(logits, [Term.of_labels(batch.labels[head])], 1 / logits.shape[0]).total
        for head, logits in outputs.items()
    )
    loss.backward()
    return outputs, loss


def set_gradients(model, seed, size):
    """In place where there are some, since `Parameters` owns their memory."""
    torch.manual_seed(seed)
    for weight in model.parameters():
        values = torch.randn_like(weight) * size
        weight.grad = values if weight.grad is None else weight.grad.copy_(values)


def assert_near(ours, theirs, what, error=2e-4):
    """Within fp32 rounding of the tensor's own scale."""
    torch.testing.assert_close(
        ours,
        theirs,
        rtol=0,
        atol=error * theirs.abs().max().item() + 1e-6,
        msg=lambda m: f"{what}: {m}",
    )


LIMITS = Limits(10_000, 64, 2)


def foreign_shard(path, rows, first=0, length=12, **storage):
    """A shard as other tools write it, with BERT's ids. Token 1 of each row is its number."""
    ids = np.zeros((rows, length), np.int32)
    ids[:, :9] = [101, 0, 500, 103, 102, 103, 502, 503, 102]
    ids[:, 1] = 1000 + first + np.arange(rows)
    with h5py.File(path, "w") as shard:
        for name, values in {
            "input_ids": ids,
            "input_mask": (ids > 0).astype(np.int8),
            "segment_ids": ((ids > 0) & (np.arange(length) > 4)).astype(np.int8),
            "masked_lm_positions": np.tile([3, 5, 0], (rows, 1)),
            "masked_lm_ids": np.tile([600, 601, 0], (rows, 1)),
            "next_sentence_labels": np.arange(rows, dtype=np.int8) % 2,
        }.items():
            shard.create_dataset(name, data=values, **storage)
    return path


def samples(source, masker=None):
    shards = find_shards(str(source)).training
    counts = [Reader(shards, LIMITS).summary(index) for index in range(len(shards))]
    return Samples(shards, counts, LIMITS, masker)


def assert_same_rows(a, b):
    for ours, theirs in zip(a, b, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))
