"""Finding the newest snapshot that is whole."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from codistill.checkpoint.snapshot import (
    MARKER,
    DamagedSnapshotError,
    Snapshot,
    is_partial,
    snapshot_folders,
)
from codistill.distributed.startup import Share, alone
from codistill.errors import InputError, abridged
from codistill.storage.copies import fetch


def candidates(path: Path, step: int | None = None) -> list[Path]:
    """A run's snapshot folders, newest first, or only `step`'s. `path` may be a snapshot."""
    if (path / MARKER).exists():
        return [path]
    folders = snapshot_folders(path)
    if step is None:
        return list(folders.values())
    if step not in folders:
        steps = abridged(map(str, folders), most=8) or "none"
        raise InputError(f"{path} has no snapshot of step {step}; it has: {steps}")
    return [folders[step]]


def committed(path: Path) -> Iterator[Snapshot]:
    """Those of the `candidates` whose marker can be read, newest first."""
    for folder in candidates(path):
        with suppress(InputError):
            yield Snapshot.open(folder)


def faults(snapshot: Snapshot, names: Iterable[str], share: Share = alone) -> list[str]:
    """What is wrong with these of its files. Any that are still in a store are downloaded."""
    fetch(snapshot.folder, names := list(names))
    return [fault for fault in share(snapshot.fault, names) if fault]


def newest_whole(
    folders: Iterable[Path],
    needed: Callable[[Snapshot], list[str]],
    report: Callable[[str], None],
    share: Share = alone,
) -> Snapshot | None:
    """The first snapshot whose `needed` files pass their checksums. Those before are reported.

    None means that nothing was ever committed. If all that were are damaged, that is an error.
    """
    damage = None
    for folder in folders:
        # One rank reads the marker, so that all of them reach the same verdict.
        snapshot, was_committed = share(_try_open, [folder])[0]
        if isinstance(snapshot, str):
            found = [snapshot]
        elif not (found := faults(snapshot, needed(snapshot), share)):
            return snapshot
        report(f"{found[0]}; passing over it")
        if was_committed and not damage:
            damage = found[0]
    if damage:
        raise InputError(
            f"{damage}, and there is no whole snapshot to use instead. Restore its files, or use "
            "a new --output_dir"
        )
    return None


def _try_open(folder: Path) -> tuple[Snapshot | str, bool]:
    try:
        return Snapshot.open(folder), True
    except DamagedSnapshotError as error:
        return str(error), not is_partial(folder)
