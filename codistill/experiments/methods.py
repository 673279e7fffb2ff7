"""From a recipe to each method's config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from codistill.codistillation.config import MODE_ALIASES
from codistill.compat.config import UNUSED
from codistill.config import TRAINED, TrainConfig
from codistill.errors import InputError, did_you_mean, logger
from codistill.options.fields import values
from codistill.options.flags import resolve
from codistill.options.layers import Layer, Origin

BASELINES = ("alone", "all-reduce", "diloco")
MODES = ("original", "overlap", "logit", "topk", "sampled")
_COMPARISON = Origin("the comparison")


class Variant(NamedTuple):
    """A method that a recipe defines: the built-in one that it starts from, and its changes."""

    method: str
    changes: Layer


@dataclass(frozen=True)
class Method:
    name: str
    config: TrainConfig
    sides: int
    """The machines that the link joins. All-reduce has several, though it is one team."""


def chosen_values(config: TrainConfig) -> dict[str, Any]:
    """Those from which `train` would make this config again, with no recipe or dialect."""
    every, spent = values(config), {"recipe", "dialect", *UNUSED}
    names = (name for name, origin in config.origins.items() if origin != TRAINED)
    return {name: every[name] for name in names if name not in spent}


def choose_methods(
    recipe: TrainConfig, variants: Mapping[str, Variant], names: Sequence[str], ranks: int | None
) -> list[Method]:
    """Without `names`: the baselines, the recipe's own mode, and every variant.

    `recipe` still holds its idle values, since each may apply to one of the methods.
    """
    for flag in ("phase2", "exchange_dir", "resume_from", "skip_checkpoint"):
        if values(recipe)[flag]:
            raise InputError(
                f"--{flag} cannot be compared; each run is one whole phase, in one job"
            )
    given = chosen_values(recipe)
    if recipe.data.text or given.keys() & {"epochs", "max_tokens"}:
        raise InputError(
            "a comparison takes prepared shards as --input_file, and its length as --max_steps"
        )
    if recipe.distill.num_teams == 1:
        raise InputError("a comparison needs --num_teams 2 or more")
    steps = recipe.schedule.max_steps  # Every method needs the same length and evaluations.
    given |= {"max_steps": steps, "eval_steps": recipe.eval.eval_steps or max(1, steps // 20)}
    recipe = recipe.choosing(_COMPARISON.name, num_teams=recipe.distill.num_teams or 2)
    team_size = recipe.team_size(ranks or recipe.fewest_ranks)
    own = recipe.distill.mode if recipe.distill.payload == "dense" else recipe.distill.payload
    own = "original" if own == "none" else own

    methods = []
    for name in dict.fromkeys(names or (*BASELINES, own, *variants)):
        kind, changes = variants.get(name, Variant(name, Layer(_COMPARISON, {})))
        kind = MODE_ALIASES.get(kind, kind)
        kind = kind or (name if name in BASELINES + MODES else MODE_ALIASES.get(name, own))
        if kind not in BASELINES + MODES:
            known = *BASELINES, *MODES, *variants
            raise InputError(f"unknown method {kind}{did_you_mean(kind, known)}")
        try:
            base = Layer(_COMPARISON, given | _changes(recipe, kind))
            config = resolve(TrainConfig, [base, changes], "train")
        except InputError as error:
            raise InputError(f"method {name}: {error}") from None
        sides = recipe.num_teams if kind == "all-reduce" else config.num_teams
        count = sides * team_size + config.teacher.ranks
        methods.append(Method(name, config.choosing("the job", num_ranks=count), sides))
    unused = given.keys() - {name for method in methods for name in method.config.origins}
    for note in recipe.no_effect("none of the methods uses it", *sorted(unused)):
        logger.warning(note)
    return methods


def _changes(recipe: TrainConfig, kind: str) -> dict[str, Any]:
    """What does not apply to a method drops out by itself."""
    teams, batch = recipe.num_teams, recipe.data.train_batch_size
    changes: dict[str, Any] = {"num_teams": teams, "train_batch_size": batch}
    if kind in ("original", "overlap"):
        return changes | {"online_distillation": kind}
    if kind == "logit":
        return changes | {"online_distillation": kind, "logit_payload": "dense"}
    if kind in MODES:
        compact = {"logit_payload": kind, "distillation_loss": "cross_entropy"}
        return changes | {"online_distillation": "logit"} | compact
    if kind == "diloco":
        every = recipe.diloco.every or recipe.distill.every
        return changes | {"online_distillation": "none", "diloco_steps": every}
    together = batch * teams if kind == "all-reduce" else batch
    return {"num_teams": 1, "diloco_steps": 0, "train_batch_size": together}
