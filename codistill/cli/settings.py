"""The settings of `train`, from these layers. A later one wins.

    defaults < what the model and data imply < a dialect < the stored run < recipes < command line

What depends on the size of the data is implied later, by `spec/implied.py`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codistill.checkpoint.config import CheckpointConfig
from codistill.cli.recipes import Recipe, open_recipes
from codistill.compat.dialects import OLDER_DEFAULTS, Translation, translate
from codistill.config import STORED, TRAINED, TrainConfig
from codistill.data.config import DataConfig, StorageConfig
from codistill.distributed.environment import launched
from codistill.errors import InputError
from codistill.metrics.peaks import read_gpus
from codistill.options import presets
from codistill.options.fields import build, fields
from codistill.options.flags import check_required, given_values, read_flags
from codistill.options.layers import COMMAND_LINE, Layer, Origin, Settings, naming_origins

if TYPE_CHECKING:
    from codistill.checkpoint.history import StoredOptions

Report = Callable[[str], None]

_LENGTHS = ("max_steps", "epochs", "max_tokens")
# Phase 2 does not inherit what was chosen for phase 1's length and data.
_OF_ONE_PHASE = {
    *("max_steps", "learning_rate", "warmup_steps", "start_warmup_step", "cooldown_steps"),
    *("lr_decay_steps", "eval_steps", "extra_masking", "extra_masking_falls"),
    *(name for name, field in fields(DataConfig).items() if "kept" in field.metadata),
}


def resolve_settings(
    argv: Sequence[str], about: str | None, report: Report, keep_idle: bool = False
) -> TrainConfig:
    """`num_ranks` comes back filled in, since an older trainer's batch may depend on it."""
    said = translate(argv)
    typed = read_flags(TrainConfig, said.flags, "train", about)
    dialect = Layer(said.origin, read_flags(TrainConfig, said.defaults, "train").values)
    command = [*_recipe_layers(TrainConfig, typed), typed]
    chosen = Settings(TrainConfig, command)
    check_required(chosen, "train")
    if bool(chosen.values.get("text")) == bool(chosen.values.get("input_file")):
        raise InputError(
            "give either --text, or --input_file for prepared shards (see codistill train --help)"
        )
    settings = layered(TrainConfig, [dialect], typed, _implied_layers, argv, report)
    if not keep_idle:
        settings.drop_idle(report)
    with naming_origins(settings.origins):
        config = build(TrainConfig, settings.values | {"origins": settings.origins})
        config = _as_meant(with_ranks(config), said, [dialect, *command])
    for note in said.notes:
        report(note)
    return config


def layered(
    kind: type[TrainConfig],
    first: Sequence[Layer],
    typed: Layer,
    implied: Callable[[Settings], list[Layer]],
    argv: Sequence[str],
    report: Report,
) -> Settings:
    """`implied` gives the lowest layers, from what the others have chosen."""
    chosen = Settings(kind, [*_recipe_layers(kind, typed), typed])
    check_required(chosen, kind.command)
    stored = _find_stored(chosen)
    _check_removed(chosen, stored, report)
    begun = _stored_layer(kind, stored, chosen)
    layers = [*first, begun, *_recipe_layers(kind, typed, stored, begun), typed]
    settings = Settings(kind, [*implied(Settings(kind, layers)), *layers])
    _note_kept(settings, chosen, report)
    _mix_inputs(settings, given_values(argv, "--input_file"), stored, report)
    _choose_length(settings, report)
    _fit_fragments(settings)
    return settings


def _recipe_layers(
    kind: type[TrainConfig],
    typed: Layer,
    stored: "StoredOptions | None" = None,
    begun: Layer | None = None,
) -> list[Layer]:
    """A preset that the stored run names may have changed since, so the run's values stand."""
    recipes = open_recipes(typed)
    tops = [recipe.layer(kind) for recipe in recipes]
    phase2 = Settings(kind, [*tops, typed]).values.get("phase2")
    layers = []
    for recipe, top in zip(recipes, tops, strict=True):
        table = recipe.layer(kind, "phase2")  # A slip in it should stop phase 1 too.
        own = [top, table] if phase2 else [top]
        if stored and begun and _names(stored, recipe):
            names = _overridden_by(kind, own)
            if phase2 and stored.phase == 1:
                names -= table.values.keys()
            own.append(Layer(STORED, {k: v for k, v in begun.values.items() if k in names}))
        layers += own
    return layers


def _overridden_by(kind: type[TrainConfig], layers: Sequence[Layer]) -> set[str]:
    known, names = fields(kind), {name for layer in layers for name in layer.values}
    names |= {other for name in names for other in known[name].metadata.get("replaces", ())}
    return names | {"max_steps"} if names & {*_LENGTHS} else names


def _names(stored: "StoredOptions", recipe: Recipe) -> bool:
    if (named := stored.values.get("recipe")) is None:  # Version 1 of snapshots does not say.
        return recipe.is_preset and stored.own
    return recipe.is_preset and recipe.path.stem in (Path(name).stem for name in named)


def _find_stored(chosen: Settings) -> "StoredOptions | None":
    build(StorageConfig, chosen.values).apply()
    config = build(CheckpointConfig, chosen.values)
    if not (config.url or config.resume_from or config.output_dir.is_dir()):
        return None
    from codistill.checkpoint.history import StoredOptions, stored_options
    from codistill.compat.checkpoint import checkpoint_files

    stored, source = stored_options(config), config.resume_from or config.output
    if stored is None and isinstance(source, Path) and checkpoint_files(source, None):
        return StoredOptions(OLDER_DEFAULTS | {"recipe": []}, config.phase, own=False)
    return stored


def _check_removed(chosen: Settings, stored: "StoredOptions | None", report: Report) -> None:
    """The command that began a run must resume it, so that run alone takes a removed flag."""
    for name, value in chosen.values.items():
        traits = chosen.fields[name].metadata
        if value and "removed" in traits:
            message = f"{chosen.origins[name].refer(name)} has been removed; {traits['help']}"
            if not stored or stored.values.get(name) != value:
                raise InputError(message)
            if "free" in traits:
                report(message)


def _stored_layer(
    kind: type[TrainConfig], stored: "StoredOptions | None", chosen: Settings
) -> Layer:
    """What decided the run's course, as far as it had any effect and this job can take it over."""
    if stored is None:
        return Layer(STORED, {})
    known = {name: value for name, value in stored.values.items() if name in chosen.fields}
    known |= {name: tuple(value) for name, value in known.items() if isinstance(value, list)}
    left = set(Settings(kind, [Layer(STORED, known)]).idle())
    if stored.phase == 1 and chosen.values.get("phase2"):
        left |= _OF_ONE_PHASE
    if known.get("num_teams") == 1:  # A team that has trained alone may gain peers.
        left |= {"num_teams", "diloco_steps"}
    if "resume_teams" in chosen.values:
        left |= {"num_teams"}
    for name in known:
        traits = chosen.fields[name].metadata
        if "free" in traits and "kept" not in traits:
            left.add(name)
    return Layer(STORED, {name: value for name, value in known.items() if name not in left})


def _implied_layers(chosen: Settings) -> list[Layer]:
    """The defaults that other choices call for."""
    now, layers = chosen.with_defaults(), []

    def imply(cause: str, **values: Any) -> None:
        layers.append(Layer(Origin(cause), values))

    if now.init_checkpoint or now.init_teacher_layers:
        preset = Recipe.open(presets.folder() / "continue.toml").layer(TrainConfig)
        layers.append(Layer(TRAINED, preset.values))
    elif now.masked_lm_prob:
        highest = DataConfig.extra_masking + 0.15
        imply("--masked_lm_prob", extra_masking=max(0.0, round(highest - now.masked_lm_prob, 6)))
    models = len(presets.listed_paths(now.config_file)) if now.config_file else 1
    apart = chosen.values.keys() & {"num_teams", "diloco_steps", "exchange_dir"}
    if models > 1 and not apart and chosen.values.get("online_distillation", "family") == "family":
        imply("--config_file", online_distillation="family", num_teams=models)
    if now.phase2:
        imply("--phase2", extra_masking=0.0)
    if now.text:
        imply("the default for --text", eval_on_start=True)
    for name, schedule in (
        ("cooldown_proportion", "wsd"),
        ("cooldown_steps", "wsd"),
        ("lr_decay_steps", "polynomial"),
    ):
        if name in chosen.values:
            imply(f"--{name}", lr_schedule=schedule)
    if now.teacher_cache:
        imply("--teacher_cache", dynamic_masking=False)
    if now.distillation_loss and chosen.origins["distillation_loss"] != STORED:
        imply("--distillation_loss", teacher_loss=now.distillation_loss)
    return layers


def _note_kept(settings: Settings, chosen: Settings, report: Report) -> None:
    kept = [
        f"--{name} {settings.values[name]}"
        for name, value in chosen.values.items()
        if settings.origins.get(name) == STORED and value not in (settings.values[name], "auto")
    ]
    if kept:
        report(f"the run keeps what it began with, and not its presets' values: {', '.join(kept)}")


def _mix_inputs(
    settings: Settings, typed: Sequence[str], stored: "StoredOptions | None", report: Report
) -> None:
    if len(sources := list(dict.fromkeys(typed))) < 2:
        return
    now = settings.with_defaults()
    began_so = stored and stored.values.get("input_file") == now.input_file
    if began_so and stored and stored.phase == 1 + now.phase2 and not now.allow_changes:
        report(f"this run began with {now.input_file} alone, so only the last --input_file is used")
    elif now.phase2 and now.dialect != "codistill":  # Their scripts add to phase 1's flags.
        report(f"as in {now.dialect}'s trainer, only the last --input_file is used")
    else:
        settings.add(Layer(COMMAND_LINE, {"input_file": ",".join(sources)}))


def _choose_length(settings: Settings, report: Report) -> None:
    """Of the ways to give the run's length, the last one wins."""
    given = [name for name in settings.values if name in _LENGTHS]
    for name in given[:-1]:
        origin = settings.origins[name]
        if origin == COMMAND_LINE:
            report(f"--{name}: no effect, since --{given[-1]} gives the length")
        settings.remove(name)


def _fit_fragments(settings: Settings) -> None:
    """Each fragment needs a step of its own, and a preset cannot know the user's interval."""
    now, origin = settings.with_defaults(), settings.origins.get("diloco_fragments")
    if origin and not origin.by_user and 0 < now.diloco_steps < now.diloco_fragments:
        settings.add(Layer(Origin("--diloco_steps"), {"diloco_fragments": now.diloco_steps}))


def with_ranks(config: TrainConfig) -> TrainConfig:
    if config.gpus is not None and (count := read_gpus(config.gpus)[0]):
        if config.origin("num_ranks") == COMMAND_LINE and config.parallel.num_ranks != count:
            raise InputError(f"--gpus {config.gpus} makes {count} ranks, so leave --num_ranks out")
        return config.choosing("--gpus", num_ranks=count)
    if me := launched():
        return config.implying("the launcher", num_ranks=me.world_size)
    return config.implying("the fewest that will do", num_ranks=config.fewest_ranks)


def _as_meant(config: TrainConfig, said: Translation, layers: Sequence[Layer]) -> TrainConfig:
    """A dialect reads the command alone. The stored run's values have been through it before."""
    command = Settings(TrainConfig, layers)
    command.add(Layer(said.origin, {"num_ranks": config.parallel.num_ranks}))
    changes = said.changes(command, lambda: config.team_size(config.parallel.num_ranks or 1))
    return config.choosing(said.origin.name, **changes)
