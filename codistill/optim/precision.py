"""Choosing a precision, and scaling the loss for fp16."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from codistill.distributed.host import is_amd
from codistill.losses.fused import without_autocast
from codistill.optim.config import PrecisionConfig, PrecisionName

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The narrowest model in which a CPU is known to gain more in products than it loses to casts.
_NARROWEST_FOR_CPU_BF16 = 128
_GROWTH_INTERVAL = 2000


def choose_precision(name: PrecisionName, device: torch.device, width: int) -> str:
    """Resolve "auto": bf16 where the hardware multiplies it faster than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        faster = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        # Intel's AVX-512 BF16 instructions are slower than its fp32 ones. AMD's are faster.
        native = torch.cpu._is_amx_tile_supported() or (
            torch.cpu._is_avx512_bf16_supported() and is_amd()
        )
        faster = native and width >= _NARROWEST_FOR_CPU_BF16
    elif device.type == "meta":  # It stands for the cards that `--gpus` names.
        faster = True
    else:
        faster = getattr(torch.get_device_module(device), "is_bf16_supported", bool)()
    return "bf16" if faster else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":  # An fp32 teacher may run inside its student's autocast.
        return without_autocast(device)
    return torch.autocast(device.type, DTYPES[precision])


class LossScale(nn.Module):
    """The factor on the loss, and a count of the steps skipped for non-finite gradients.

    Both stay on the device. Unlike torch's GradScaler it can be static, and it counts at any
    precision, so that a run that only ever skips can be stopped.
    """

    value: Tensor
    good_in_a_row: Tensor
    skipped_in_a_row: Tensor

    def __init__(self, value: float, dynamic: bool) -> None:
        super().__init__()
        self.dynamic = dynamic
        self.register_buffer("value", torch.tensor(float(value)))
        self.register_buffer("good_in_a_row", torch.tensor(0))
        self.register_buffer("skipped_in_a_row", torch.tensor(0))

    @classmethod
    def from_config(cls, config: PrecisionConfig, precision: str) -> Self:
        if precision != "fp16":
            return cls(1, dynamic=False)
        return cls(config.loss_scale or config.init_loss_scale, dynamic=not config.loss_scale)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        """A static scale is the config's, not the snapshot's."""
        super().load_state_dict({**state, **({} if self.dynamic else {"value": self.value})})

    def update(self, skipped: Tensor) -> None:
        self.skipped_in_a_row.add_(1).mul_(skipped)
        if self.dynamic:
            self.good_in_a_row.add_(1).mul_(~skipped)
            grow = self.good_in_a_row == _GROWTH_INTERVAL
            self.good_in_a_row.mul_(~grow)
            self.value.mul_(1 + 1.0 * grow - 0.5 * skipped).clamp_(min=1)
