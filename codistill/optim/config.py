"""The options of the optimizer, its schedule, and the precision."""

from dataclasses import dataclass
from typing import Literal

from codistill.utils.errors import InputError
from codistill.utils.options import free, option

PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Optimizer"""

    name: Literal["lamb", "adam", "bert_lamb", "bert_adam"] = option(
        "adam is AdamW, and the bert_ ones are Google's", "lamb", flag="optimizer", common=True
    )
    weight_decay: float = option(
        "the weight decay; biases and norms get none", 0.01, least=0, flag="weight_decay_rate"
    )
    beta1: float = option("the decay of the first moment", 0.9, least=0, below=1)
    beta2: float = option("the decay of the second moment", 0.999, least=0, below=1)
    max_grad_norm: float = option("clip the gradients' norm to this; 0 does not clip", 1.0, least=0)
    apex: bool = free("use apex's FusedLAMB or FusedAdam", False)

    def __post_init__(self) -> None:
        if self.apex and self.name not in ("lamb", "adam"):
            raise InputError(f"apex has no {self.name}; leave --apex out")


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """Learning rate"""

    max_steps: int = option("the updates in this phase", 1000, least=1, common=True)
    epochs: float | None = free(
        "the length as each team's passes over the data", None, above=0, most=1e9, common=True
    )
    max_tokens: int | None = free("the length as the tokens that each team sees", None, least=1)
    learning_rate: float = option("the peak learning rate", 5e-5, least=0, common=True)
    warmup_proportion: float = option(
        "the share of the steps that warm up", 0.01, least=0, most=1, common=True
    )
    warmup_steps: float = option("the warm-up's length, in place of that share", 0.0, least=0)
    start_warmup_step: float = option("the step at which warm-up is at zero", 0.0)
    lr_decay_power: float | None = option(
        "the decay's exponent (default: 0.5 for lamb, 1 for adam)", None, least=0, most=100
    )
    lr_decay_steps: int | None = option("the step at which the rate reaches zero", None, least=1)
    lr_step_offset: int = option("the first update's place on the curve", 0, least=0)


@dataclass(frozen=True, kw_only=True)
class PrecisionConfig:
    """Precision"""

    name: PrecisionName = option(
        "auto is bf16 where that is faster, else fp32", "auto", flag="precision", common=True
    )
    loss_scale: float = option("a static loss scale for fp16; 0 is dynamic", 0.0, least=0)
    init_loss_scale: float = free("where the dynamic loss scale starts", 2.0**20, above=0)
    max_skipped_steps: int = free("stop after this many non-finite steps in a row", 30, least=1)

    def __post_init__(self) -> None:
        if self.loss_scale and self.name != "fp16":
            raise InputError("--loss_scale applies only with --precision fp16")
