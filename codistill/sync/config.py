"""The options of parameter averaging."""

from dataclasses import dataclass
from typing import Literal

from codistill.errors import InputError
from codistill.options.fields import Condition, free, option

_HIGHEST_AUTO_RATE = 1.5

_AVERAGES = Condition(lambda o: o.diloco_steps, "with --diloco_steps")
_STREAMS = Condition(lambda o: o.diloco_steps and o.diloco_bits, "with --diloco_bits")
_IN_ONE_JOB = Condition(lambda o: not o.exchange_dir, "without --exchange_dir")
_BETWEEN_JOBS = Condition(
    lambda o: o.diloco_steps and o.exchange_dir, "with --exchange_dir and --diloco_steps"
)


@dataclass(frozen=True, kw_only=True)
class DiLoCoConfig:
    """DiLoCo"""

    every: int = option(
        "the steps between DiLoCo's outer steps; 0 is off",
        0,
        least=0,
        flag="diloco_steps",
        common=True,
    )
    lr: float | Literal["auto"] = option(
        "the outer learning rate; auto chooses it by the number of teams",
        "auto",
        above=0,
        flag="diloco_lr",
        when=_AVERAGES,
    )
    momentum: float | Literal["auto"] = option(
        "the outer momentum; auto chooses it by the number of teams",
        "auto",
        least=0,
        below=1,
        flag="diloco_momentum",
        when=_AVERAGES,
    )
    bits: int | None = option(
        "compress each value to 1, 2 or 4 bits, and send it in the background",
        None,
        flag="diloco_bits",
        needs=_AVERAGES,
    )
    density: float = option(
        "send only this share of the values, the largest",
        1.0,
        above=0,
        most=1,
        flag="diloco_density",
        needs=_STREAMS,
    )
    fragments: int = option(
        "send the model in this many parts, which take turns",
        1,
        least=1,
        flag="diloco_fragments",
        when=_IN_ONE_JOB,
        needs=_STREAMS,
    )
    delay: int | None = option(
        "the steps until a fragment is applied (default: until the next one leaves)",
        None,
        least=0,
        flag="diloco_delay",
        when=_IN_ONE_JOB,
        needs=_STREAMS,
    )
    reduce_scatter: bool = option(
        "each team averages a slice, so that its bytes barely grow with the number of teams",
        False,
        flag="diloco_reduce_scatter",
        when=_IN_ONE_JOB,
        needs=_STREAMS,
    )
    deadline: float = free(
        "between separate jobs, the seconds for which a round stays open for late teams",
        60.0,
        above=0,
        flag="diloco_deadline",
        needs=_BETWEEN_JOBS,
    )
    checkpoint_rounds: int = free(
        "between separate jobs, the rounds between the whole copies that newcomers start from",
        50,
        least=1,
        flag="diloco_checkpoint_rounds",
        needs=_BETWEEN_JOBS,
    )

    def outer_settings(self, teams: float) -> tuple[float, float]:
        """The rate and the momentum.

        The mean of n teams' noisy changes is √n times shorter than one of them. `auto` makes up
        for that, by the rate as far as is stable, and by momentum beyond.
        """
        gain = max(1, teams) ** 0.5
        lr = min(gain, _HIGHEST_AUTO_RATE) if self.lr == "auto" else self.lr
        return lr, max(0, 1 - lr / gain) if self.momentum == "auto" else self.momentum

    def describe(self, teams: int | None) -> str:
        """Between separate jobs, the number of `teams` changes from round to round."""
        rates = "rate {:.3g}, momentum {:.2g}".format(*self.outer_settings(teams or 1))
        if teams is None and "auto" in (self.lr, self.momentum):
            rates = "a rate that suits each round's teams"
        text = f"DiLoCo every {self.every:,} steps at {rates}"
        if self.bits:
            text += f", {self.density * 100:.3g}% of the values in {self.bits} bit(s)"
        return text

    def __post_init__(self) -> None:
        if self.bits not in (None, 1, 2, 4):
            raise InputError(f"--diloco_bits must be 1, 2 or 4, not {self.bits}")
        for name, value in (("fragments", self.fragments), ("delay", self.delay or 0)):
            if self.bits and value > self.every:
                raise InputError(
                    f"--diloco_{name} {value} must be at most --diloco_steps {self.every}"
                )
