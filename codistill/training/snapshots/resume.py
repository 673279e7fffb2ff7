"""Deciding where a job starts, and refusing one that would silently become another run."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codistill.bert.config import BertConfig, parse_config
from codistill.bert.older.checkpoint import checkpoint_files
from codistill.errors import InputError
from codistill.flags import fields
from codistill.training.job.sharing import Share
from codistill.training.options import TrainOptions
from codistill.training.options.teams import TeamOptions
from codistill.training.snapshots.format import Position, Snapshot
from codistill.training.snapshots.older import find_older
from codistill.training.snapshots.search import candidates, newest_whole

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
_TEAM_OPTIONS = fields(TeamOptions).keys()
_ONLY_AT_FIRST = ("init_checkpoint", "init_teacher_layers")
_ONCE_ONLY = ("resume_step", "resume_teams")


@dataclass(frozen=True)
class Start:
    position: Position
    snapshot: Snapshot | None = None
    sources: tuple[int, ...] = ()
    """For each of the job's teams, the saved team whose part it takes."""

    @property
    def regrouped(self) -> bool:
        return self.sources != tuple(range(self.snapshot.num_teams if self.snapshot else 0))

    @property
    def begins_phase(self) -> bool:
        return bool(self.snapshot and self.snapshot.position.phase != self.position.phase)

    def source_of(self, team: int, options: TrainOptions) -> int:
        return self.sources[options.job_teams.index(team)]

    def config_of(self, team: int, options: TrainOptions) -> BertConfig:
        """As the snapshot has it, also for a team that is another job."""
        assert self.snapshot is not None
        if team in options.job_teams:
            return self.snapshot.config(self.source_of(team, options))
        every = self.snapshot.settings.get("models")
        values = every[team % len(every)] if every else self.snapshot.settings["model"]
        return parse_config(values, str(self.snapshot.folder))


def find_start(options: TrainOptions, notes: list[str], share: Share) -> Start:
    """The output folder's newest whole snapshot, else `--resume_from`'s, else the beginning."""

    def search(path: Path, step: int | None, teams: str | None) -> Snapshot | None:
        def needed(snapshot: Snapshot) -> list[str]:
            return snapshot.needed_files(_sources(snapshot, len(options.job_teams), teams))

        folders = share(lambda _: candidates(path, step), [None])[0]
        if not options.phase2:  # Phase 1's command stays valid after phase 2 has begun.
            folders = share(lambda _: _before_phase2(folders), [None])[0]
        return newest_whole(folders, needed, notes.append, share)

    step = options.resume_step if options.resume_step >= 0 else None
    teams = options.resume_teams
    has_own, already_applied = share(_history, [options])[0]
    if already_applied:
        step = teams = None
    source = options.output_dir if has_own else options.resume_from or options.output_dir
    older = share(lambda _: _from_older_trainer(source, step, options), [None])[0]
    snapshot, passed_over = older or (search(source, step, teams), [])
    notes += passed_over
    if snapshot is not None:
        sources = _sources(snapshot, len(options.job_teams), teams)
        return Start(_position(snapshot, options), snapshot, sources)
    if options.phase2 or options.resume_from or step is not None or teams:
        hint = "run phase 1 first, or name its folder with --resume_from" * options.phase2
        raise InputError(f"{source} has no whole snapshot to go on from; {hint}".rstrip("; "))
    if options.resume_from_checkpoint and not options.init_checkpoint:
        notes.append(f"--resume_from_checkpoint: {source} has no snapshot yet; starting at step 0")
    return Start(Position(options.seed))


def _from_older_trainer(
    folder: Path, step: int | None, options: TrainOptions
) -> tuple[Snapshot, list[str]] | None:
    """Its checkpoint and the notes on it, unless the folder has a snapshot of ours to use."""
    older = dict(checkpoint_files(folder, options.checkpoint_prefix))
    if not older or step not in (None, *older):
        return None
    ours = (each.position for each in map(_committed, candidates(folder)) if each)
    if any(at.phase <= options.phase and step in (None, at.step) for at in ours):
        return None
    notes: list[str] = []
    return find_older(folder, step, options, notes.append), notes


def _committed(folder: Path) -> Snapshot | None:
    try:
        return Snapshot.open(folder)
    except InputError:
        return None


def _before_phase2(folders: list[Path]) -> list[Path]:
    """The folders older than any of phase 2. With none, all stay, so that the error says why."""
    first = 0
    for index, snapshot in enumerate(map(_committed, folders)):
        if snapshot and snapshot.position.phase == 2:
            first = index + 1
    return folders[first:] or folders


def _history(options: TrainOptions) -> tuple[bool, bool]:
    """Whether the output folder has a snapshot, and whether this same command wrote its newest.

    If it did, `--resume_step` and `--resume_teams` have had their effect, and a requeued job
    must not go back again.
    """
    newest = next(filter(None, map(_committed, candidates(options.output_dir))), None)
    if newest is None:
        return False, False
    now = options.as_json()
    names = (*options.settings(), *_ONCE_ONLY)
    return True, all(newest.options.get(name, now[name]) == now[name] for name in names)


def _sources(snapshot: Snapshot, teams: int, listed: str | None) -> tuple[int, ...]:
    saved = snapshot.num_teams
    if listed is None:
        if saved not in (1, teams):
            raise InputError(
                f"{snapshot.folder} holds {saved} teams, but --num_teams is {teams}. Use a new "
                "--output_dir, or say which saved team each takes, such as --resume_teams "
                + ",".join(str(team % saved) for team in range(teams))
            )
        return tuple(team % saved for team in range(teams))
    words = [word.strip() for word in listed.split(",")]
    if len(words) != teams or not set(words) <= set(map(str, range(saved))):
        raise InputError(
            f"--resume_teams {listed} must list {teams} saved team(s), each from 0 to {saved - 1}"
        )
    return tuple(map(int, words))


def _position(snapshot: Snapshot, options: TrainOptions) -> Position:
    saved, claimed = snapshot.position, options.phase1_end_step
    if not options.phase2:
        if saved.phase == 2:
            raise InputError(f"{snapshot.folder} is in phase 2; pass --phase2")
        return saved
    end = saved.phase_start if saved.phase == 2 else saved.step
    if claimed is not None and claimed != end:
        raise InputError(
            f"--phase1_end_step is {claimed}, but by {snapshot.folder} phase 1 reached step {end}; "
            f"pass {end}" + ", or finish phase 1 first" * (claimed > end and not snapshot.finished)
        )
    if saved.phase == 2:
        return saved
    if claimed is None and not snapshot.finished:
        raise InputError(
            f"phase 1 stopped at step {end} of {snapshot.settings['max_steps']}; finish it first, "
            f"or pass --phase1_end_step {end} to leave it there"
        )
    return dataclasses.replace(saved, phase=2, phase_start=end, samples=0)


def check_unchanged(start: Start, settings: dict[str, Any], options: TrainOptions) -> None:
    if start.snapshot is None:
        return
    before = start.snapshot.settings
    names = set(settings) - {name for name in _ONLY_AT_FIRST if settings[name] is None}
    if start.begins_phase:
        names &= _KEPT_ACROSS_PHASES
    if before["num_teams"] == 1 < options.team_count:
        names -= _TEAM_OPTIONS
    if options.resume_teams:
        names -= {"num_teams", "models"}
    refuse_changes(before, {n: settings[n] for n in sorted(names)}, options, start.snapshot.folder)


def refuse_changes(
    before: dict[str, Any], now: dict[str, Any], options: TrainOptions, where: Path
) -> None:
    allowed = options.allowed_changes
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
