"""What a codistiller is asked to do, and which requests make no sense."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from codistill.errors import InputError
from codistill.losses import Divergence

Mode = Literal["none", "original", "overlap", "logit"]
LossName = Literal["kl_divergence", "cross_entropy"]
Topology = Literal["all", "ring"]
WeightFormat = Literal["fp32", "bf16", "int8"]
Payload = Literal["dense", "topk", "sampled"]

_CHOICES = {
    "mode": Mode,
    "loss": LossName,
    "topology": Topology,
    "weight_format": WeightFormat,
    "payload": Payload,
}
_LEAST = {"burnin_steps": 0, "every": 1, "delay": 1, "payload_size": 1}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Codistiller`'s arguments of the same names. None stands for the mode's default."""

    mode: Mode
    burnin_steps: int
    every: int
    loss: LossName | None
    weight: float
    temperature: float
    peer_dropout: bool
    topology: Topology
    weight_format: WeightFormat | None
    delay: int | None
    pull: float
    payload: Payload
    payload_size: int | None

    @property
    def swaps_weights(self) -> bool:
        return self.mode in ("original", "overlap")

    @property
    def runs_peers(self) -> bool:
        """Swaps that only pull the weights together need no predictions."""
        return self.swaps_weights and bool(self.weight or not self.pull)

    @property
    def loss_name(self) -> LossName:
        return self.loss or ("kl_divergence" if self.payload == "dense" else "cross_entropy")

    @property
    def divergence(self) -> Divergence:
        reverse = self.loss_name == "kl_divergence"
        return Divergence(self.weight, self.temperature, reverse, drop_broken_targets=True)

    @property
    def wire_format(self) -> WeightFormat:
        return self.weight_format or ("bf16" if self.mode == "overlap" else "fp32")

    @property
    def steps_in_flight(self) -> int:
        return (self.delay or -(-self.every // 2)) if self.mode == "overlap" else 0

    def shares_batches(self, step: int) -> bool:
        return self.mode == "logit" and step >= self.burnin_steps

    def swap_due(self, step: int) -> bool:
        """Whether weights leave after `step` completed steps."""
        return step >= self.burnin_steps and (step - self.burnin_steps) % self.every == 0

    def peers_of(self, team: int, num_teams: int) -> list[int]:
        """The teams from which `team` learns."""
        if self.topology == "ring":
            return [(team + 1) % num_teams]
        return [other for other in range(num_teams) if other != team]

    def check(self, through_folder: bool, name: Callable[[str], str] = str) -> None:
        """`name` gives the user's own word for an argument."""
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in (None, *(known := typing.get_args(choices))):
                raise InputError(
                    f"{name(key)} must be one of {', '.join(known)}, not {getattr(self, key)!r}"
                )
        for key, least in _LEAST.items():
            if (value := getattr(self, key)) is not None and value < least:
                raise InputError(f"{name(key)} must be at least {least}, not {value}")

        compact, mode = self.payload != "dense", name("mode")
        weights = self.swaps_weights, f"{mode} original or overlap"
        for key, given, (applies, where) in (
            ("payload", compact, (self.mode == "logit", f"{mode} logit")),
            ("payload_size", self.payload_size, (compact, f"{name('payload')} topk or sampled")),
            ("delay", self.delay, (self.mode == "overlap", f"{mode} overlap")),
            ("weight_format", self.weight_format, weights),
            ("pull", self.pull, weights),
            ("peer_dropout", self.peer_dropout and self.mode == "logit", weights),
            ("folder", through_folder, weights),
        ):
            if given and not applies:
                raise InputError(f"{name(key)} applies only with {where}")
        if compact and self.loss == "kl_divergence":
            raise InputError(
                f"{name('loss')} kl_divergence needs the peer's probability of every token, which "
                f"{name('payload')} {self.payload} does not send; use cross_entropy, or dense"
            )
        if self.delay and through_folder:
            raise InputError(
                f"{name('delay')} cannot be kept with {name('folder')}, "
                "where weights are used as soon as they are found"
            )
        if not 0 <= self.pull <= 1:
            raise InputError(f"{name('pull')} must be from 0 to 1, not {self.pull}")
        if self.pull and through_folder:
            raise InputError(
                f"{name('pull')} needs weights from the same step, which {name('folder')} "
                "does not promise"
            )
        if self.steps_in_flight > self.every:
            raise InputError(
                f"{name('delay')} {self.delay} is longer than {name('every')} {self.every}; "
                "one swap must arrive before the next leaves"
            )
