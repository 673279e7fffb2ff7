"""Removing snapshots. Only what this program wrote, and knows to be replaced, ever goes."""

import re
from pathlib import Path

from codistill.checkpoint.best import best_first, has_diverged
from codistill.checkpoint.search import committed
from codistill.checkpoint.snapshot import MARKER, UNFINISHED, Snapshot, snapshot_folder
from codistill.checkpoint.source import SOURCE_FILE
from codistill.data.tokenizer.vocabulary import VOCABULARY_FILES
from codistill.errors import logger
from codistill.storage.store import Store

_SCRATCH = re.compile(r"\.tmp\w{6}")  # safetensors' own
_PART = re.compile(r"team\.(0|[1-9]\d*)\.(model|state)\.safetensors")


def discard(folder: Store) -> None:
    """Anything that the user put in the folder stays, and so does a folder behind a link.

    The marker lists a snapshot's files. One that never had a marker is known by its files' names.
    """
    if isinstance(folder.root, Path) and folder.root.is_symlink():
        return
    manifest = folder.read_json(MARKER) or folder.read_json(UNFINISHED) or {}
    is_ours = manifest["files"].__contains__ if "files" in manifest else _has_our_name
    names = list(filter(is_ours, folder.list()))
    if folder.exists(MARKER):  # It goes first, so that the snapshot never looks whole in part.
        folder.rename(MARKER, UNFINISHED)
    folder.remove(*names, UNFINISHED)
    folder.remove_if_empty()


def _has_our_name(name: str) -> bool:
    if unfinished := re.fullmatch(r"\.(.+)\.partial", name):
        name = unfinished[1]
    known = name in (MARKER, SOURCE_FILE, *VOCABULARY_FILES)
    return known or bool(_PART.fullmatch(name) or _SCRATCH.fullmatch(name))


def own_snapshots(run: Path) -> list[Snapshot]:
    """The whole ones, newest first. A copy under another step's name is the user's."""
    return [s for s in committed(run) if s.folder == snapshot_folder(run, s.position.step)]


def prune(run: Path, keep: int, last_finite_step: int) -> None:
    for snapshot in surplus(own_snapshots(run), keep, last_finite_step):
        try:
            discard(Store(snapshot.folder))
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
