"""Deciding where a job starts."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.search import candidates, committed, newest_whole
from codistill.checkpoint.snapshot import RUN_FILES, RunRecord, Snapshot, TrainState, stored_config
from codistill.distributed.startup import Share, once
from codistill.errors import InputError
from codistill.models.config import BertConfig
from codistill.storage.copies import local_copy, named_as

OtherFormat = Callable[[Path, int | None], tuple[Snapshot, list[str]] | None]
"""From a folder and any step, to another trainer's checkpoint there and the notes on it."""


@dataclass(frozen=True)
class ResumePoint:
    state: TrainState
    snapshot: Snapshot | None = None
    sources: dict[int, int] = field(default_factory=dict)
    """For each of the job's teams, the saved team whose part it takes."""

    @property
    def regrouped(self) -> bool:
        saved = self.snapshot.num_teams if self.snapshot else 0
        return list(self.sources.values()) != list(range(saved))

    @property
    def begins_phase(self) -> bool:
        return bool(self.snapshot and self.snapshot.position.phase != self.state.phase)

    def config_of(self, team: int) -> BertConfig:
        """As the snapshot has it, also for a team that is another job."""
        assert self.snapshot is not None
        if team in self.sources:
            return self.snapshot.config(self.sources[team])
        every = self.snapshot.settings.get("models")
        values = every[team % len(every)] if every else self.snapshot.settings["model"]
        return stored_config(values, str(self.snapshot.folder))


def find_resume_point(
    config: CheckpointConfig,
    record: RunRecord,
    job_teams: range,
    other_format: OtherFormat,
    notes: list[str],
    share: Share,
) -> ResumePoint:
    """The output folder's newest whole snapshot, else `--resume_from`'s, else the beginning."""

    def search(path: Path, step: int | None, teams: str | None) -> Snapshot | None:
        def needed(snapshot: Snapshot) -> list[str]:
            return snapshot.needed_files(_sources(snapshot, len(job_teams), teams))

        folders = once(share, lambda: _folders(path, step, config.phase))
        return newest_whole(folders, needed, notes.append, share)

    step = config.resume_step if config.resume_step >= 0 else None
    teams = config.resume_teams
    has_own, already_applied = once(share, lambda: _history(config.output_dir, record))
    if already_applied:
        step = teams = None
    source = config.output_dir if has_own else config.resume_from or config.output_dir
    with named_as(source, folder := local_copy(source, RUN_FILES)):
        other = once(share, lambda: other_format(folder, step))
        snapshot, passed_over = other or (search(folder, step, teams), [])
    notes += passed_over
    if snapshot is not None:
        sources = zip(job_teams, _sources(snapshot, len(job_teams), teams), strict=True)
        return ResumePoint(_state(snapshot, config), snapshot, dict(sources))
    if config.phase2 or config.resume_from or step is not None or teams:
        hint = "run phase 1 first, or name its folder with --resume_from" * config.phase2
        raise InputError(f"{source} has no whole snapshot to go on from; {hint}".rstrip("; "))
    if config.resume_from_checkpoint and not record.options["init_checkpoint"]:
        notes.append(f"--resume_from_checkpoint: {source} has no snapshot yet; starting at step 0")
    return ResumePoint(TrainState(record.options["seed"]))


def _folders(run: Path, step: int | None, phase: int) -> list[Path]:
    """Phase 1's command stays valid after phase 2 has begun, so it takes the folders before that.

    If there are none, all stay, so that the error says why.
    """
    folders = candidates(run, step)
    later = [each.folder for each in committed(run) if each.position.phase > phase]
    if later and later[-1] in folders:
        return folders[folders.index(later[-1]) + 1 :] or folders
    return folders


def _history(run: Path, record: RunRecord) -> tuple[bool, bool]:
    """Whether the output folder has a snapshot, and whether this same command wrote its newest.

    If it did, `--resume_step` and `--resume_teams` have had their effect, and a requeued job
    must not go back again.
    """
    newest = next(committed(run), None)
    if newest is None:
        return False, False
    now, names = record.options, (*record.settings, "resume_step", "resume_teams")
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


def _state(snapshot: Snapshot, config: CheckpointConfig) -> TrainState:
    saved, claimed = snapshot.position, config.phase1_end_step
    if not config.phase2:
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
