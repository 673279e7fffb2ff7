"""Comparing one of our models with transformers' own."""

import reference
import torch
import torch.nn.functional as F
from samples import assert_near, backward

from codistill.checkpoint.names import to_transformers
from codistill.losses import dense
from codistill.models.batch import Batch


def assert_matches_transformers(ours, theirs, rows, gradient_error=2e-4):
    outputs, loss = backward(ours, Batch.pack(*rows))
    heads = reference.predict(theirs, rows)
    expected = sum(F.cross_entropy(logits, labels) for logits, labels in heads)
    expected.backward()
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    for (name, logits), (their_logits, _) in zip(outputs.items(), heads, strict=True):
        assert_near(dense(logits), their_logits, name)
    gradients = {n: p.grad for n, p in ours.named_parameters() if p.grad is not None}
    gradients = to_transformers(gradients, ours.config)
    every = dict(theirs.named_parameters(remove_duplicate=False))
    compared = {every[name]: name for name in every if name in gradients}  # Tied, one name does.
    for name, parameter in theirs.named_parameters():
        if parameter.grad is not None:
            assert_near(gradients[compared[parameter]], parameter.grad, name, gradient_error)
