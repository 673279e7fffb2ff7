"""From a recipe to each method's config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from codistill.config import TrainConfig
from codistill.distill.config import MODE_ALIASES, DistillConfig
from codistill.sync.config import DiLoCoConfig
from codistill.utils.errors import InputError, did_you_mean
from codistill.utils.flags import as_flags, parse
from codistill.utils.options import fields, replace, values

BASELINES = ("alone", "all-reduce", "diloco")
MODES = ("original", "overlap", "logit", "topk", "sampled")
_FOR_WEIGHTS = ("swap_precision", "swap_delay", "swap_pull", "peer_dropout")
_FOR_LOGITS = ("logit_payload", "logit_payload_size")
_FOR_TEAMS = fields(DistillConfig) | fields(DiLoCoConfig)


class Variant(NamedTuple):
    """A method that a recipe defines: the built-in one that it starts from, and its changes."""

    method: str
    flags: list[str]


@dataclass(frozen=True)
class Method:
    name: str
    config: TrainConfig
    sides: int
    """The machines that the link joins. All-reduce has several, though it is one team."""


def choose_methods(
    recipe: TrainConfig, variants: Mapping[str, Variant], names: Sequence[str], ranks: int | None
) -> list[Method]:
    """Without `names`: the baselines, the recipe's own mode, and every variant."""
    for flag in ("phase2", "exchange_dir", "resume_from", "skip_checkpoint"):
        if values(recipe)[flag]:
            raise InputError(
                f"--{flag} cannot be compared; each run is one whole phase, in one job"
            )
    if recipe.data.text or recipe.schedule.epochs or recipe.schedule.max_tokens:
        raise InputError(
            "a comparison takes prepared shards as --input_file, and its length as --max_steps"
        )
    if recipe.distill.num_teams == 1:
        raise InputError("a comparison needs --num_teams 2 or more")
    recipe = replace(
        recipe,
        num_teams=recipe.distill.num_teams or 2,
        eval_steps=recipe.eval.eval_steps or max(1, recipe.schedule.max_steps // 20),
        dialect="codistill",  # Its meanings have been applied.
        bert_model=None,
    )
    team_size = recipe.team_size(ranks or recipe.fewest_ranks)
    own = recipe.distill.mode if recipe.distill.payload == "dense" else recipe.distill.payload
    own = "original" if own == "none" else own

    methods = []
    for name in dict.fromkeys(names or (*BASELINES, own, *variants)):
        kind, flags = variants.get(name, Variant(name, []))
        kind = MODE_ALIASES.get(kind, kind)
        kind = kind or (name if name in BASELINES + MODES else MODE_ALIASES.get(name, own))
        if kind not in BASELINES + MODES:
            known = *BASELINES, *MODES, *variants
            raise InputError(f"unknown method {kind}{did_you_mean(kind, known)}")
        try:
            flags = as_flags(replace(recipe, **_changes(recipe, kind))) + flags
            config = parse(TrainConfig, flags, "train")
        except InputError as error:
            raise InputError(f"method {name}: {error}") from None
        sides = recipe.num_teams if kind == "all-reduce" else config.num_teams
        count = sides * team_size + config.teacher.ranks
        methods.append(Method(name, replace(config, num_ranks=count), sides))
    return methods


def _changes(recipe: TrainConfig, kind: str) -> dict[str, Any]:
    def reset(*names: str) -> dict[str, Any]:
        return {name: _FOR_TEAMS[name].default for name in names}

    if kind in ("original", "overlap"):
        idle = reset(*_FOR_LOGITS, *["swap_delay"] * (kind == "original"))
        return idle | {"online_distillation": kind}
    if kind == "logit":
        return reset(*_FOR_WEIGHTS, *_FOR_LOGITS) | {"online_distillation": kind}
    if kind in MODES:
        compact = {"logit_payload": kind, "distillation_loss": None}
        return reset(*_FOR_WEIGHTS) | {"online_distillation": "logit"} | compact
    for_teacher = ("distillation_weight", "distillation_temperature", "distillation_loss")
    apart = reset(*_FOR_TEAMS.keys() - set(for_teacher * recipe.teacher.enabled))
    if kind == "diloco":
        kept = values(recipe.diloco) | {"num_teams": recipe.num_teams}
        return apart | kept | {"diloco_steps": recipe.diloco.every or recipe.distill.every}
    teams = recipe.num_teams if kind == "all-reduce" else 1
    return apart | {"train_batch_size": recipe.data.train_batch_size * teams}
