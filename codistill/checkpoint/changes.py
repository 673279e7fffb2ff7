"""Refusing a resumed job that would silently become another run."""

from collections.abc import Set
from pathlib import Path
from typing import Any

from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.migrate import migrated
from codistill.checkpoint.resume import ResumePoint
from codistill.checkpoint.snapshot import Snapshot
from codistill.codistillation.config import DistillConfig
from codistill.errors import InputError
from codistill.optim.config import ScheduleConfig
from codistill.options.fields import build, fields
from codistill.sync.config import DiLoCoConfig

# Phase 2 is there to change the data, the batch and the schedule, but not these.
_KEPT_ACROSS_PHASES = {
    "model",
    "models",
    "optimizer",
    "num_teams",
    "team_index",
    "online_distillation",
}
# What a team that has trained alone has not used, and so may choose afresh when it gains peers.
_TEAM_OPTIONS = {*fields(DistillConfig), *fields(DiLoCoConfig)}
_WSD_LENGTHS = {"max_steps", "cooldown_proportion", "cooldown_steps"}
_ONLY_AT_FIRST = ("init_checkpoint", "init_teacher_layers", "vocab_size")


def check_unchanged(
    resume: ResumePoint, settings: dict[str, Any], unchosen: Set[str], config: CheckpointConfig
) -> None:
    """The settings that are `unchosen` had no effect on the stored run, or have none now."""
    if resume.snapshot is None:
        return
    before = migrated(resume.snapshot.settings)
    names = set(settings) - unchosen - {name for name in _ONLY_AT_FIRST if settings[name] is None}
    if resume.begins_phase:
        names &= _KEPT_ACROSS_PHASES
    if before["num_teams"] == 1 < settings["num_teams"]:
        names -= _TEAM_OPTIONS
    if before.get("lr_schedule") == settings["lr_schedule"] == "wsd" and not resume.begins_phase:
        names -= _length_may_change(resume.snapshot, settings, config)
    if config.resume_teams:
        names -= {"num_teams", "models"}
    refuse_changes(before, {n: settings[n] for n in sorted(names)}, config, resume.snapshot.folder)


def _length_may_change(
    snapshot: Snapshot, now: dict[str, Any], config: CheckpointConfig
) -> set[str]:
    """Where the rate is flat in both schedules, a run can be extended or cooled down."""
    step, flat = snapshot.position.phase_step, snapshot.flat_steps
    assert flat is not None
    if step in flat and step in (build(ScheduleConfig, now).flat_steps or ()):
        return _WSD_LENGTHS
    allowed = config.allowed_changes & {"max_steps", "all"}
    if (
        flat
        and step > flat[-1]
        and now["max_steps"] != snapshot.settings["max_steps"]
        and not allowed
    ):
        raise InputError(
            f"{snapshot.folder} has begun to cool down; to change the run's length, go back to "
            f"where that began with --resume_step {snapshot.position.phase_start + flat[-1]}"
        )
    return set()


def refuse_changes(
    before: dict[str, Any], now: dict[str, Any], config: CheckpointConfig, where: Path
) -> None:
    allowed = config.allowed_changes
    if "data" in before and "data" in now:  # Earlier releases knew a shard only by its start.
        before = before | {"data": {"content": now["data"]["content"]} | before["data"]}
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    changed = [name for name in changed if name not in allowed and "all" not in allowed]
    if changed:
        changes = "; ".join(_describe(name, before[name], now[name]) for name in changed)
        raise InputError(
            f"{where} belongs to a run with other settings: {changes}. Use a new --output_dir, "
            f"or go on from there with --allow_changes {','.join(changed)}"
        )


def _describe(name: str, before: Any, now: Any) -> str:
    if name == "models":
        return "the teams' models (--config_file) differ"
    if name == "teacher":
        return f"the teacher's weights (--teacher) were {before or 'none'}, now {now or 'none'}"
    if not isinstance(now, dict):
        return f"--{name} was {before}, now {now}"
    flag = {"model": "--config_file", "data": "--input_file"}[name]
    keys = [key for key in now if before.get(key) != now[key]][:3]
    details = ", ".join(f"{key} was {before.get(key)}, now {now[key]}" for key in keys)
    return f"the {name} ({flag}) differs: {details}"
