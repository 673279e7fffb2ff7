"""Matrix products, by the faster of the two libraries that torch has for fp32 on a CPU.

torch always asks MKL, which leaves AVX-512 unused on AMD's processors. oneDNN does not. The
choice depends on the machine and the shapes, never on a timing, so a run can be repeated exactly.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.host import is_amd

PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and is_amd()
)
# Below this many multiplications, making a kernel for each new shape costs more than it saves.
SMALLEST = 1 << 28


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a matrix `x`, where no gradient is needed."""
    if _suits_onednn(x, weight):
        bias = None if bias is None else bias.contiguous()  # It would ignore the stride.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a matrix `x`."""
    return (_Linear.apply if _suits_onednn(x, weight) else F.linear)(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        PREFERS_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        # Compiled code leaves this last choice until it runs, so that any size will do.
        and (torch.compiler.is_compiling() or len(x) * weight.numel() >= SMALLEST)
    )


# For the compiler, which must not look inside.
_opaque_product = torch.library.custom_op("codistill::product", product, mutates_args=())
_opaque_product.register_fake(lambda x, weight, _=None: x.new_empty((x.shape[0], weight.shape[0])))


def _traceable_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_opaque_product if torch.compiler.is_compiling() else product)(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _traceable_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_bias = upstream.sum(0) if ctx.needs_input_grad[2] else None
        # oneDNN would first copy the transposed `upstream`, and lose what it gains.
        return _traceable_product(upstream, weight.T), upstream.T @ x, d_bias
