"""Removing snapshots. Only what this program wrote, and knows to be replaced, ever goes."""

from contextlib import suppress
from pathlib import Path

from codistill.checkpoint.best import best_first, has_diverged
from codistill.checkpoint.snapshot import MARKER, UNFINISHED, Snapshot, snapshot_folders
from codistill.checkpoint.source import SOURCE_FILE
from codistill.data.vocabulary import VOCABULARY_FILES
from codistill.utils.errors import InputError, logger

OUR_FILES = (
    MARKER,
    "team.[0-9]*.model.safetensors",
    "team.[0-9]*.state.safetensors",
    *VOCABULARY_FILES,
    SOURCE_FILE,
    ".*.partial",
    ".tmp??????",  # safetensors' own scratch files
    UNFINISHED,
)


def discard(folder: Path) -> None:
    """Anything that the user put in the folder stays, and so does a folder behind a link."""
    if folder.is_symlink():
        return
    (folder / UNFINISHED).touch()
    for pattern in OUR_FILES:  # The marker first, so that it never looks whole in part.
        for path in folder.glob(pattern):
            path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def prune(run: Path, keep: int, last_finite_step: int) -> None:
    snapshots = []
    for folder in snapshot_folders(run).values():
        with suppress(InputError):
            snapshots.append(Snapshot.open(folder))
    for snapshot in surplus(snapshots, keep, last_finite_step):
        try:
            discard(snapshot.folder)
        except OSError as error:
            logger.warning(f"cannot remove {snapshot.folder} ({error.strerror}); training goes on")


def surplus(snapshots: list[Snapshot], keep: int, last_finite_step: int) -> list[Snapshot]:
    """All that need not be kept, of `snapshots` that come newest first.

    The first `keep` are kept, and so are each phase's last and best, any before a cooldown, and
    the newest that has not diverged. While steps are being skipped, so is the newest from which a
    finite step followed.
    """
    kept = [*snapshots[:keep], *{s.position.phase: s for s in reversed(snapshots)}.values()]
    kept += [s for s in snapshots if s.position.phase_step in (s.flat_steps or ())[-1:]]
    kept += [s for s in snapshots if not has_diverged(s, snapshots)][:1]
    for phase in {s.position.phase for s in snapshots}:
        own = [s for s in snapshots if s.position.phase == phase]
        # Where the teams train different models, each one has a best of its own.
        for team in range(own[0].num_teams) if own[0].settings.get("models") else [None]:
            kept.append(best_first(own, team)[0].snapshot)
    if snapshots and last_finite_step < snapshots[0].position.step:
        kept += [s for s in snapshots if s.position.step < last_finite_step][:1] or snapshots[-1:]
    return [each for each in snapshots if each not in kept]
