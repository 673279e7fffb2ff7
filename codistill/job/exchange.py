"""Keeping a job out of an `--exchange_dir` that another run has used.

Such a job would take that run's weights, or learn from its teams. So each team leaves a record of
how it began, both there and in its own folder.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from codistill.checkpoint.snapshot import START_RECORD
from codistill.comm.messages import UnusableError
from codistill.comm.store import weights_name
from codistill.errors import InputError
from codistill.metrics.status import status_name
from codistill.models.digest import digest
from codistill.spec.run import RunSpec
from codistill.spec.start import initial_model
from codistill.storage.local import write_json
from codistill.storage.store import Store
from codistill.sync.ledger import Ledger

FORMAT_VERSION = 1


@contextmanager
def joining_exchange(spec: RunSpec) -> Iterator[None]:
    """The first rank joins the other teams inside this block. A refusal leaves no record.

    A store that is down is passed over here, since each kind of exchange reports that itself.
    """
    config, snapshot = spec.config, spec.resume.snapshot
    start, is_new = None, not snapshot or snapshot.settings.get("team_index") is None
    if config.distill.folder and is_new:
        start = _start(spec)
    elif config.distill.folder and snapshot:
        start = Store(snapshot.run).read_json(START_RECORD)
    if not (start and config.distill.folder):
        yield
        return
    store, name = Store(config.distill.folder), f"teams/{config.job_teams[0]}.start.json"
    with suppress(OSError, UnusableError):
        _check(spec, store, start)
        if is_new and not store.exists(name):
            _check_unrecorded(spec, store, start)
    yield
    write_json(config.checkpoint.output_dir / START_RECORD, start)
    with suppress(OSError):
        if not store.exists(name):
            store.write(name, json.dumps(start).encode())
            try:
                _check(spec, store, start)  # Another team may have begun at the same moment.
            except InputError:
                store.remove(name)
                raise


def _start(spec: RunSpec) -> dict[str, Any]:
    """Digests of the weights that the team was given, if any, and of all that decides its run."""
    team, resume = spec.config.job_teams[0], spec.resume
    if resume.snapshot:
        given = resume.snapshot.read(resume.sources[team], "model")
    else:
        initial = initial_model(spec.config, team, spec.teacher)
        given = initial.weights if initial else {}
    weights = digest(given[name].float() for name in sorted(given)) if given else None
    settings = spec.settings | {"init_checkpoint": weights, "seed": resume.state.seed}
    run = digest([json.dumps(settings, sort_keys=True)])
    return {"format": FORMAT_VERSION, "weights": weights, "run": run}


def _check(spec: RunSpec, store: Store, start: dict[str, Any]) -> None:
    for name in store.list("teams"):
        if not (found := re.fullmatch(r"(\d+)\.start\.json", name)):
            continue
        team, theirs = int(found[1]), store.read_json(f"teams/{name}") or {}
        is_ours = team == spec.config.job_teams[0]
        # Teams that only codistil may start from different models.
        if (is_ours or spec.config.diloco.every) and theirs.get("weights") != start["weights"]:
            raise _another_run(store, f"its team {team} began from other weights")
        if is_ours and theirs.get("run") != start["run"]:
            raise _another_run(store, f"its team {team} began with other settings or data")


def _check_unrecorded(spec: RunSpec, store: Store, start: dict[str, Any]) -> None:
    """Teams that an earlier release began have no records, but round 0 has a digest."""
    config, team = spec.config, spec.config.job_teams[0]
    used = [name for name in (status_name(team), weights_name(team)) if store.exists(name)]
    recorded = any(name.endswith(".start.json") for name in store.list("teams"))
    first = Ledger(store, 0).record(0) if config.diloco.every else None
    if first is None:
        if used:
            raise _another_run(store, f"this job did not write {used[0]}")
    elif used or (start["weights"] and not recorded):
        model = spec.models.starting(config, spec.resume, team)
        if digest(each for each in model.parameters() if each.requires_grad) != first.start:
            raise _another_run(store, "it began from other weights")


def _another_run(store: Store, cause: str) -> InputError:
    return InputError(
        f"--exchange_dir {store.root} holds another run: {cause}; use a new --exchange_dir, or "
        "give the command with which that run began"
    )
