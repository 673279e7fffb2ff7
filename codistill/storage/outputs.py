"""The folder that a command makes, here or at a URL. It is whole, or it says that it is not.

The files are made in a scratch folder. Before the first of them moves into place, a manifest lists
them with their checksums. That is how the next job knows what a killed one left, and what is the
user's.
"""

import threading
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from codistill.errors import InputError, abridged
from codistill.storage.cache import cache_folder, folder_name
from codistill.storage.claim import UPLOAD, Claim, uploads
from codistill.storage.local import lock, remove_scratch, sync
from codistill.storage.store import RemoteFile, Store, list_files
from codistill.storage.urls import URL, Location

STAGING = ".codistill-partial"
"""At a URL it is the manifest. On a disk it is a folder, with that and the scratch files."""
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 2.0, 10.0


@contextmanager
def output_folder(place: Location, shared: bool = False) -> Iterator[Path]:
    """Yield a scratch folder, whose visible files move to `place` once all are made.

    One job at a time may do this. `place` must be empty, unless it is a local folder that may be
    `shared` with files of other names.
    """
    claim = Claim(Store(place), manifest_name(place), uuid.uuid4().hex, temporary=True)
    if isinstance(place, Path):
        work = place / STAGING
    else:
        work, shared = cache_folder() / "uploads" / folder_name(place), False
    scratch, keep = work / "files", False
    with lock(work / "lock", _busy(place)):
        try:
            remove_scratch(scratch)
            with ExitStack() as stack:
                _begin(claim, shared, stack)
                scratch.mkdir()
                with blaming(place, scratch):
                    yield scratch
                for hidden in scratch.glob(".*"):
                    remove_scratch(hidden)
                try:
                    _publish(claim, scratch, shared)
                except OSError as error:
                    keep = isinstance(place, URL)
                    kept = f". The files are kept in {scratch}" * keep
                    raise InputError(f"cannot write {place}: {error.strerror}{kept}") from error
        finally:
            if not keep:
                remove_scratch(scratch)
                Store(work).remove("lock")
                Store(work).remove_if_empty()


def holds(place: Location, *names: str) -> bool:
    """Whether a folder that `output_folder` wrote is whole, and has these files."""
    store = Store(place)
    return all(map(store.exists, names)) and not store.exists(manifest_name(place))


def check_whole(folder: Path) -> None:
    if (folder / manifest_name(folder)).exists():
        raise _unfinished(folder, "written")


def whole_listing(url: URL, deep: bool = True) -> dict[str, RemoteFile]:
    """As `list_files`, but it refuses a folder whose upload has not finished."""
    if STAGING in (files := list_files(url, deep)):
        raise _unfinished(url, "uploaded")
    return files


def move_aside(place: Location) -> Location | None:
    """Give a folder the first free name that ends in a number, if there is such a folder."""
    if not _names(place):
        return None
    parent = Store(place.parent)
    aside = parent.unused_name(place.name)
    if isinstance(place, Path):
        return place.rename(place.with_name(aside))
    files, store = list_files(place), Store(place)
    for name in files:
        parent.copy(f"{place.name}/{name}", f"{aside}/{name}")
    copied = {name: file.version for name, file in files.items() if name != STAGING}
    store.write(STAGING, Claim(store, STAGING, "").record(files=copied))
    store.remove(*copied, STAGING)
    return parent.place(aside)


def _begin(claim: Claim, shared: bool, stack: ExitStack) -> None:
    """Take the place, and remove what a killed job had moved there. A refusal changes nothing."""
    store, place = claim.store, claim.store.root
    earlier = store.read_json(claim.name) or {}
    if isinstance(place, URL) and earlier.get("job") and _is_alive(store):
        raise InputError(_busy(place))
    listed = earlier.get("files", {})
    if isinstance(place, URL):
        _check_free(place, [], shared, apart_from=_left(store, listed))
        claim.take(files=listed)  # A lack of permission shows before the work, and not after it.
        stack.enter_context(_heartbeat(claim))
    _check_free(place, [], shared, apart_from=(left := _left(store, listed)))
    for name in left:
        store.remove(name)
        for folder in Path(name).parents[:-1]:
            store.remove_if_empty(str(folder))
    if isinstance(place, Path):
        store.remove(claim.name)
    elif listed:
        claim.write({claim.name: claim.record()})


def _publish(claim: Claim, scratch: Path, shared: bool) -> None:
    store, place = claim.store, claim.store.root
    paths = filter(Path.is_file, sorted(scratch.rglob("*")))
    made = {path.relative_to(scratch).as_posix(): path for path in paths}
    manifest = claim.record(files={name: Store(scratch).sha256(name) for name in made})
    if isinstance(place, URL):
        claim.check()
    _check_free(place, made, shared)
    if isinstance(place, URL):
        claim.write({claim.name: manifest} | made)
        claim.check()
    else:
        for path in made.values():
            sync(path)
        store.write(claim.name, manifest)
        for name, path in made.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(place / name)
        sync(place)
    store.remove(claim.name)


def _left(store: Store, listed: dict[str, str]) -> list[str]:
    """Those of a manifest's files that are there, and are as it describes them."""
    return [
        name
        for name, proof in listed.items()
        if not {"/", ".."} & set(Path(name).parts)
        and (version := store.version(name))
        and (proof == version or proof == store.sha256(name))
    ]


def _check_free(
    place: Location, wanted: Iterable[str], shared: bool, apart_from: Collection[str] = ()
) -> None:
    others = _names(place) - _tops(apart_from) - {STAGING}
    if taken := sorted(others & _tops(wanted) if shared else others):
        raise InputError(f"{place} is not empty ({abridged(taken)}); choose another --output_dir")


def _names(place: Location) -> set[str]:
    if isinstance(place, Path):
        return {path.name for path in place.glob("*")}
    return _tops(name or place.name for name in list_files(place) if not name.startswith(UPLOAD))


def _tops(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}


@contextmanager
def _heartbeat(claim: Claim) -> Iterator[None]:
    """Show jobs on other machines that this one is alive, and give up a claim that is unused."""
    name, ended = f"{UPLOAD}{claim.job}.alive", threading.Event()

    def beat() -> None:
        beats = count()
        while not ended.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                claim.store.write(name, b"%d" % next(beats))

    (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_SILENCE_SECONDS)
        with suppress(OSError):
            claim.store.remove(name)
            record = claim.store.read_json(claim.name) or {}
            if record.get("job") == claim.job and not record.get("files"):
                claim.store.remove(claim.name)


def _is_alive(store: Store) -> bool:
    """Whether the job that has the claim gives any sign of life. No two clocks are compared."""
    before = uploads(store), store.read_json(STAGING)
    deadline = time.monotonic() + _SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_HEARTBEAT_SECONDS / 4)
        if (uploads(store), store.read_json(STAGING)) != before:
            return True
    return False


@contextmanager
def blaming(place: Location, scratch: Path) -> Iterator[None]:
    """Name the folder whose disk failed, and not a scratch file that is gone."""
    try:
        yield
    except OSError as error:
        if error.filename and not Path(error.filename).is_relative_to(scratch):
            raise
        folder = place if isinstance(place, Path) else cache_folder()
        raise OSError(error.errno, error.strerror, str(folder)) from error


def manifest_name(place: Location) -> str:
    return STAGING if isinstance(place, URL) else f"{STAGING}/manifest.json"


def _busy(place: Location) -> str:
    return f"another job is writing {place}; use another --output_dir"


def _unfinished(place: Location, how: str) -> InputError:
    return InputError(
        f"{place} is only partly {how}; let the command that writes it finish, or run it again"
    )
