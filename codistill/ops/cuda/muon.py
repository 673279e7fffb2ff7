"""The elementwise parts of Muon's update, each in one pass over memory."""

import triton
import triton.language as tl
from triton.language import tensor

BLOCK = tl.constexpr(2048)


@triton.jit
def nesterov(
    gradients: tensor, momentum: tensor, result: tensor, scale: tensor, decay: tensor, count: tensor
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, factor = places < count, tl.load(scale)
    gradient, mean = tl.load(gradients + places, real) * factor, tl.load(momentum + places, real)
    gradient = tl.where(factor > 0, gradient, mean)
    mean += (1 - decay) * (gradient - mean)
    tl.store(momentum + places, mean, real)
    tl.store(result + places, gradient + decay * (mean - gradient), real)


@triton.jit
def descend(weights: tensor, update: tensor, kept: tensor, rate: tensor, count: tensor) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = places < count
    step = tl.load(update + places, real).to(tl.float32) * tl.load(rate)
    tl.store(weights + places, tl.load(weights + places, real) * tl.load(kept) - step, real)
