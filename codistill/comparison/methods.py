"""From a recipe to each method's options."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from codistill.errors import InputError, did_you_mean
from codistill.flags import as_flags, fields, parse
from codistill.recipes import Variant
from codistill.training.options import TrainOptions
from codistill.training.options.teams import TeamOptions

BASELINES = ("alone", "all-reduce", "diloco")
MODES = ("original", "overlap", "logit", "topk", "sampled")
_FOR_WEIGHTS = ("swap_precision", "swap_delay", "swap_pull", "peer_dropout")
_FOR_LOGITS = ("logit_payload", "logit_payload_size")


@dataclass(frozen=True)
class Method:
    name: str
    options: TrainOptions
    sides: int
    """The machines that the link joins. All-reduce has several, though it is one team."""


def choose_methods(
    recipe: TrainOptions, variants: Mapping[str, Variant], names: Sequence[str], ranks: int | None
) -> list[Method]:
    """Without `names`: the baselines, the recipe's own mode, and every variant."""
    for flag in ("phase2", "exchange_dir", "resume_from", "skip_checkpoint"):
        if getattr(recipe, flag):
            raise InputError(
                f"--{flag} cannot be compared; each run is one whole phase, in one job"
            )
    if recipe.num_teams == 1:
        raise InputError("a comparison needs --num_teams 2 or more")
    recipe = dataclasses.replace(
        recipe,
        num_teams=recipe.num_teams or 2,
        eval_steps=recipe.eval_steps or max(1, recipe.max_steps // 20),
        dialect="codistill",  # Its meanings have been applied.
        bert_model=None,
    )
    team_size = recipe.team_size(ranks or recipe.fewest_ranks)
    own = recipe.online_distillation if recipe.logit_payload == "dense" else recipe.logit_payload
    own = "original" if own == "none" else own

    methods = []
    for name in dict.fromkeys(names or (*BASELINES, own, *variants)):
        kind, flags = variants.get(name, Variant(name, []))
        kind = kind or (name if name in BASELINES + MODES else own)
        if kind not in BASELINES + MODES:
            known = *BASELINES, *MODES, *variants
            raise InputError(f"unknown method {kind}{did_you_mean(kind, known)}")
        try:
            flags = as_flags(dataclasses.replace(recipe, **_changes(recipe, kind))) + flags
            options = parse(TrainOptions, flags, "codistill train", None)
        except InputError as error:
            raise InputError(f"method {name}: {error}") from None
        sides = recipe.team_count if kind == "all-reduce" else options.team_count
        count = sides * team_size + options.teacher_ranks
        methods.append(Method(name, dataclasses.replace(options, num_ranks=count), sides))
    return methods


def _changes(recipe: TrainOptions, kind: str) -> dict[str, Any]:
    def reset(*names: str) -> dict[str, Any]:
        return {name: fields(TeamOptions)[name].default for name in names}

    if kind in ("original", "overlap"):
        idle = reset(*_FOR_LOGITS, *["swap_delay"] * (kind == "original"))
        return idle | {"online_distillation": kind}
    if kind == "logit":
        return reset(*_FOR_WEIGHTS, *_FOR_LOGITS) | {"online_distillation": kind}
    if kind in MODES:
        compact = {"logit_payload": kind, "distillation_loss": None}
        return reset(*_FOR_WEIGHTS) | {"online_distillation": "logit"} | compact
    for_teacher = ("distillation_weight", "distillation_temperature", "distillation_loss")
    apart = reset(*fields(TeamOptions).keys() - set(for_teacher * recipe.has_teacher))
    if kind == "diloco":
        kept = {
            name: getattr(recipe, name) for name in ("num_teams", "diloco_lr", "diloco_momentum")
        }
        return apart | kept | {"diloco_steps": recipe.diloco_steps or recipe.distillation_steps}
    teams = recipe.team_count if kind == "all-reduce" else 1
    return apart | {"train_batch_size": recipe.train_batch_size * teams}
