"""The options of the optimizer, its schedule, and the precision."""

import math
from dataclasses import dataclass
from typing import Literal

from codistill.options.fields import MOST_STEPS, Condition, free, option

PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]
OPTIMIZERS = {
    "lamb": "lamb:Lamb",
    "adam": "adam:AdamW",
    "muon": "muon:Muon",
    "bert_lamb": "lamb:BertLamb",
    "bert_adam": "adam:BertAdam",
}
"""Each one's class in this package, by name, since a config must not import torch."""

_MUON = Condition(lambda o: o.optimizer == "muon", "with --optimizer muon")
WSD = Condition(lambda o: o.lr_schedule == "wsd", "with --lr_schedule wsd")
_POLYNOMIAL = Condition(lambda o: o.lr_schedule == "polynomial", "with --lr_schedule polynomial")
_FP16 = Condition(lambda o: o.precision == "fp16", "with --precision fp16")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Optimizer"""

    name: Literal["lamb", "adam", "muon", "bert_lamb", "bert_adam"] = option(
        "adam is AdamW, muon is for hidden matrices beside it, and the bert_ ones are Google's",
        "muon",
        flag="optimizer",
        common=True,
    )
    weight_decay: float = option(
        "the weight decay; biases and norms get none", 0.05, least=0, flag="weight_decay_rate"
    )
    embedding_lr_scale: float = option(
        "the factor on the rate of embeddings and output layers",
        0.2,
        above=0,
        most=1e3,
        when=_MUON,
    )
    beta1: float = option("the decay of the first moment", 0.8, least=0, below=1)
    beta2: float = option("the decay of the second moment", 0.997, least=0, below=1)
    max_grad_norm: float = option("clip the gradients' norm to this; 0 does not clip", 1.0, least=0)
    ema_decay: float = option(
        "evaluate, export and send to peers a moving average of the weights; 0 is off",
        0.0,
        least=0,
        below=1,
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """Learning rate"""

    max_steps: int = option(
        "the updates in this phase (default: as many as suit the text and the model)",
        1000,
        least=1,
        most=MOST_STEPS,
        common=True,
    )
    epochs: float | None = free(
        "the length as each team's passes over the data", None, above=0, most=1e9, common=True
    )
    max_tokens: int | None = free("the length as the tokens that each team sees", None, least=1)
    learning_rate: float | Literal["auto"] = option(
        "the peak learning rate; auto chooses it from the model, the batch and the length",
        "auto",
        least=0,
        common=True,
    )
    warmup_proportion: float = option(
        "the share of the steps that warm up",
        0.05,
        least=0,
        most=1,
        common=True,
        replaces=["warmup_steps"],
        when=Condition(lambda o: not o.warmup_steps, "without --warmup_steps"),
    )
    warmup_steps: float = option(
        "the warm-up's length, in place of that share", 0.0, least=0, most=MOST_STEPS
    )
    start_warmup_step: float = option("the step at which warm-up is at zero", 0.0)
    lr_schedule: Literal["polynomial", "wsd"] = option(
        "after warm-up, decay at once, or stay flat until a cooldown (wsd)", "wsd"
    )
    cooldown_proportion: float = option(
        "the share of the steps in which wsd cools down",
        0.6,
        above=0,
        most=1,
        replaces=["cooldown_steps"],
        when=Condition(lambda o: not o.cooldown_steps, "without --cooldown_steps"),
        needs=WSD,
    )
    cooldown_steps: int | None = option(
        "the cooldown's length, in place of that share", None, least=1, needs=WSD
    )
    lr_decay_power: float | None = option(
        "the decay's exponent (default: 1, or 0.5 for lamb's polynomial)", None, least=0, most=100
    )
    lr_decay_steps: int | None = option(
        "the step at which the rate reaches zero", None, least=1, needs=_POLYNOMIAL
    )
    lr_step_offset: int = option("the first update's place on the curve", 0, least=0)

    @property
    def flat_steps(self) -> range | None:
        """In wsd, the counts of completed steps from the end of warm-up to the cooldown's start."""
        if self.lr_schedule != "wsd":
            return None
        warmup = self.warmup_steps or self.warmup_proportion * self.max_steps
        cooldown = self.cooldown_steps or math.ceil(self.cooldown_proportion * self.max_steps)
        return range(math.ceil(warmup), max(0, self.max_steps - cooldown) + 1)


@dataclass(frozen=True, kw_only=True)
class PrecisionConfig:
    """Precision"""

    name: PrecisionName = option(
        "auto is bf16 where that is faster, else fp32", "auto", flag="precision", common=True
    )
    loss_scale: float = option("a static loss scale; 0 is dynamic", 0.0, least=0, needs=_FP16)
    init_loss_scale: float = free(
        "where the dynamic loss scale starts",
        2.0**20,
        above=0,
        when=Condition(
            lambda o: _FP16.holds(o) and not o.loss_scale, f"{_FP16.words} and no --loss_scale"
        ),
    )
    max_skipped_steps: int = free("stop after this many non-finite steps in a row", 30, least=1)
