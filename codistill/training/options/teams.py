"""The options that divide a job into teams, and say what passes between them."""

from dataclasses import dataclass
from pathlib import Path

from codistill.errors import InputError
from codistill.exchange.settings import LossName, Mode, Payload, Settings, Topology, WeightFormat
from codistill.flags import option
from codistill.training.options.files import free

# The flag for each of the library's arguments.
_FLAGS = {
    "mode": "online_distillation",
    "burnin_steps": "burnin_steps",
    "every": "distillation_steps",
    "loss": "distillation_loss",
    "weight": "distillation_weight",
    "temperature": "distillation_temperature",
    "peer_dropout": "peer_dropout",
    "topology": "topology",
    "weight_format": "swap_precision",
    "delay": "swap_delay",
    "pull": "swap_pull",
    "payload": "logit_payload",
    "payload_size": "logit_payload_size",
}


@dataclass(frozen=True, kw_only=True)
class TeamOptions:
    online_distillation: Mode = option(
        "swap weights (original), in the background (overlap), trade logits (logit), or neither",
        "none",
        section="teams",
    )
    num_teams: int | None = option(
        "(default: 2 when teams meet, else 1)", None, least=1, most=1 << 12
    )
    burnin_steps: int = option("steps before distillation, counted across phases", 0, least=0)
    distillation_steps: int = option("steps between weight swaps", 50, least=1)
    distillation_weight: float = option("the factor on the divergence", 1.0, least=0)
    distillation_loss: LossName | None = option(
        "KL(own || peer), the default for dense peers, or the forward direction", None
    )
    distillation_temperature: float = option("softens both distributions", 1.0, above=0)
    peer_dropout: bool = option("run the peer with dropout", False)
    swap_pull: float = option(
        "start alike, and at each swap move this share of the way to the peers",
        0.0,
        least=0,
        most=1,
    )
    topology: Topology = option("learn from all the other teams, or from the next only", "all")

    swap_precision: WeightFormat | None = option(
        "how weights travel (default: bf16 in overlap, else fp32)", None, section="a slow link"
    )
    swap_delay: int | None = option(
        "in overlap, steps until a swap is used (default: half of --distillation_steps)",
        None,
        least=1,
    )
    logit_payload: Payload = option("all logits, the top k and the tail, or samples", "dense")
    logit_payload_size: int | None = option(
        "tokens for each prediction (default for BERT's vocabulary: 64 top, 128 sampled)",
        None,
        least=1,
        most=1 << 22,
    )
    exchange_dir: Path | None = free("each team is its own job, and they meet in this folder", None)
    team_index: int | None = option("which of those teams this job is, from 0", None, least=0)
    max_staleness: int | None = option(
        "steps after which a silent peer is dropped (default: 10 × --distillation_steps)",
        None,
        least=1,
    )
    diloco_steps: int = option("steps between DiLoCo's outer steps; 0 is off", 0, least=0)
    diloco_lr: float = option("the outer rate", 0.7, above=0)
    diloco_momentum: float = option("the outer Nesterov momentum", 0.9, least=0, below=1)

    @property
    def team_count(self) -> int:
        alone = self.online_distillation == "none" and not self.diloco_steps
        return self.num_teams or (1 if alone else 2)

    @property
    def job_teams(self) -> range:
        """The teams that this job trains."""
        if self.team_index is None:
            return range(self.team_count)
        return range(self.team_index, self.team_index + 1)

    @property
    def exchange(self) -> Settings:
        return Settings(**{name: getattr(self, flag) for name, flag in _FLAGS.items()})

    def check_teams(self) -> None:
        if self.online_distillation != "none" and self.team_count == 1:
            raise InputError(
                f"--online_distillation {self.online_distillation} needs --num_teams 2 or more"
            )
        separate, flags = self.exchange_dir is not None, _FLAGS | {"folder": "exchange_dir"}
        self.exchange.check(separate, lambda name: f"--{flags[name]}")
        if separate != (self.team_index is not None):
            raise InputError("--exchange_dir and --team_index go together; give both")
        if self.max_staleness and not separate:
            raise InputError("--max_staleness applies only with --exchange_dir")
        if self.job_teams.stop > self.team_count:
            raise InputError(
                f"--team_index {self.team_index} must be less than --num_teams {self.team_count}"
            )
        if separate and self.diloco_steps:
            raise InputError(
                "--diloco_steps waits for every team, which --exchange_dir never does; "
                "run the teams as one job"
            )
