"""The options that divide a run into teams, and say what passes between them."""

from dataclasses import dataclass
from typing import Any, Literal

from codistill.comm.formats import Payload, WeightFormat
from codistill.errors import InputError
from codistill.options.fields import Condition, free, option
from codistill.storage.urls import Location

Mode = Literal["none", "original", "overlap", "logit"]
LossName = Literal["kl_divergence", "cross_entropy"]
Topology = Literal["all", "ring"]
MODE_ALIASES = {"weights": "original"}
LOSS_ALIASES = {"forward_kl": "cross_entropy", "reverse_kl": "kl_divergence"}

_STALE_SWAPS = 10

_SEVERAL_TEAMS = Condition(lambda o: o.num_teams != 1, "with --num_teams 2 or more")
_CODISTILS = Condition(
    lambda o: o.online_distillation != "none" and o.num_teams != 1, "with --online_distillation"
)
_EXCHANGES = Condition(
    lambda o: _CODISTILS.holds(o) and o.online_distillation != "family", _CODISTILS.words
)
_SWAPS = Condition(
    lambda o: o.online_distillation in ("original", "overlap") and o.num_teams != 1,
    "with --online_distillation weights or overlap",
)
_OVERLAPS = Condition(
    lambda o: o.online_distillation == "overlap" and o.num_teams != 1,
    "with --online_distillation overlap",
)
_LOGITS = Condition(
    lambda o: o.online_distillation == "logit" and o.num_teams != 1,
    "with --online_distillation logit",
)
_COMPACT = Condition(
    lambda o: _LOGITS.holds(o) and o.logit_payload != "dense",
    "with --logit_payload topk or sampled",
)
_SWAPS_BETWEEN_JOBS = Condition(
    lambda o: o.exchange_dir and _SWAPS.holds(o), "with --exchange_dir and --online_distillation"
)


def _for_peers_or(teachers_own: str | None) -> Condition:
    """A teacher takes the peers' value, unless it has its own. The library has no teacher."""

    def holds(o: Any) -> bool:
        teaches = any(map(vars(o).get, ("teacher", "teacher_cache")))
        return bool(_CODISTILS.holds(o)) or (teaches and vars(o).get(teachers_own) is None)

    unless = f" that has no --{teachers_own}" if teachers_own else ""
    return Condition(holds, f"with --online_distillation, or a --teacher{unless}")


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    """Teams and codistillation"""

    mode: Literal["none", "original", "overlap", "logit", "family"] = option(
        "swap weights, swap them in the background (overlap), exchange logits, or let each of a "
        "family's models teach the next smaller",
        "none",
        flag="online_distillation",
        aliases=MODE_ALIASES,
        common=True,
        needs=_SEVERAL_TEAMS,
    )
    num_teams: int | None = option(
        "the number of replicas (default: 2 when teams meet, else 1)",
        None,
        least=1,
        most=1 << 12,
    )
    burnin_steps: int = option(
        "the steps before distillation starts, counted across phases (default: a tenth of the run)",
        0,
        least=0,
        common=True,
        when=_CODISTILS,
    )
    every: int = option(
        "the steps between weight swaps (default: a tenth of the run, and at most 1,000)",
        50,
        least=1,
        flag="distillation_steps",
        when=_SWAPS,
    )
    weight: float = option(
        "the factor on the divergence (default: from 0.3 to 3, as the text repeats more)",
        1.0,
        least=0,
        flag="distillation_weight",
        when=_for_peers_or("teacher_weight"),
    )
    loss: LossName | None = option(
        "the divergence's direction (default: forward_kl)",
        None,
        flag="distillation_loss",
        aliases=LOSS_ALIASES,
        when=_for_peers_or(None),
    )
    temperature: float = option(
        "softens both distributions",
        1.0,
        above=0,
        flag="distillation_temperature",
        when=_for_peers_or("teacher_temperature"),
    )
    peer_dropout: bool = option("run the peers with dropout", False, needs=_SWAPS)
    topology: Topology = option(
        "learn from all the other teams, or from the next only", "all", when=_EXCHANGES
    )
    pull: float = option(
        "to average the teams' weights, give --diloco_steps",
        0.0,
        least=0,
        most=1,
        flag="swap_pull",
        removed=True,
        needs=_SWAPS,
    )
    weight_format: WeightFormat | None = option(
        "how weights travel (default: bf16 in overlap, else fp32)",
        None,
        flag="swap_precision",
        needs=_SWAPS,
    )
    delay: int | None = option(
        "the steps until a swap is used (default: half of --distillation_steps)",
        None,
        least=1,
        flag="swap_delay",
        needs=_OVERLAPS,
    )
    payload: Payload = option("which logits travel", "dense", flag="logit_payload", needs=_LOGITS)
    payload_size: int | None = option(
        "the tokens sent for each prediction (default: up to 64 for topk, 128 for sampled)",
        None,
        least=1,
        most=1 << 22,
        flag="logit_payload_size",
        needs=_COMPACT,
    )
    folder: Location | None = free(
        "run each team as its own job, and meet in this folder or URL", None, flag="exchange_dir"
    )
    team_index: int | None = option(
        "which of those teams this job is, from 0", None, least=0, below=1 << 12
    )
    max_staleness: int | None = option(
        "the steps after which a silent peer is dropped (default: ten swaps)",
        None,
        least=1,
        needs=_SWAPS_BETWEEN_JOBS,
    )
    max_peer_gap: float = free(
        "leave out another job's model while its loss exceeds ours by this share",
        0.02,
        least=0,
        needs=_SWAPS_BETWEEN_JOBS,
    )

    @property
    def enabled(self) -> bool:
        return self.mode != "none"

    @property
    def family(self) -> bool:
        """Whether every rank trains all the teams' models, on the same batch."""
        return self.mode == "family"

    @property
    def overlaps(self) -> bool:
        return self.mode == "overlap"

    @property
    def swaps_weights(self) -> bool:
        return self.mode in ("original", "overlap")

    @property
    def exchanges_logits(self) -> bool:
        return self.mode == "logit"

    @property
    def compact(self) -> bool:
        return self.payload != "dense"

    @property
    def runs_peers(self) -> bool:
        """Swaps that only pull the weights together need no predictions."""
        return self.swaps_weights and bool(self.weight or not self.pull)

    @property
    def loss_name(self) -> LossName:
        return self.loss or "cross_entropy"

    @property
    def reverse(self) -> bool:
        return self.loss_name == "kl_divergence"

    @property
    def wire_format(self) -> WeightFormat:
        return self.weight_format or ("bf16" if self.overlaps else "fp32")

    @property
    def steps_in_flight(self) -> int:
        return (self.delay or -(-self.every // 2)) if self.overlaps else 0

    @property
    def staleness_limit(self) -> int:
        return self.max_staleness or _STALE_SWAPS * self.every

    def shares_batches(self, step: int) -> bool:
        return self.exchanges_logits and step >= self.burnin_steps

    def swap_due(self, step: int) -> bool:
        """Whether weights leave after `step` completed steps."""
        return step >= self.burnin_steps and (step - self.burnin_steps) % self.every == 0

    def peers_of(self, team: int, num_teams: int) -> list[int]:
        """The teams from which `team` learns."""
        if self.topology == "ring":
            return [(team + 1) % num_teams]
        return [other for other in range(num_teams) if other != team]

    def __post_init__(self) -> None:
        if self.folder and (self.exchanges_logits or self.family):
            raise InputError(f"--exchange_dir applies only {_SWAPS.words}")
        if self.compact and self.reverse:
            raise InputError(
                "--distillation_loss reverse_kl needs the peer's probability of every token, which "
                f"--logit_payload {self.payload} does not send; use forward_kl, or dense"
            )
        if self.folder and (self.delay or self.pull):
            raise InputError(
                f"--swap_{'delay' if self.delay else 'pull'} cannot be kept with --exchange_dir, "
                "where weights are used as soon as they are found"
            )
        if self.steps_in_flight > self.every:
            raise InputError(
                f"--swap_delay {self.delay} is longer than --distillation_steps {self.every}; "
                "one swap must arrive before the next leaves"
            )
        if (self.folder is None) != (self.team_index is None):
            raise InputError("--exchange_dir and --team_index go together; give both")
