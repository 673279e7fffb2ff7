"""Writing a team's part of each snapshot in the background."""

import json
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import Store

from codistill.checkpoint.cleanup import prune
from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.snapshot import (
    MARKER,
    UNFINISHED,
    Kind,
    RunRecord,
    Snapshot,
    TrainState,
    describe_file,
    part_name,
    snapshot_folder,
)
from codistill.checkpoint.source import SOURCE_FILE, SourceFiles
from codistill.data.vocabulary import VOCABULARY_FILES, Vocabulary
from codistill.distributed.dtensor import whole
from codistill.metrics.jsonl import metrics_path
from codistill.utils.errors import InputError
from codistill.utils.storage import atomic, sync

Part = Mapping[Kind, Mapping[str, Tensor]]


class SnapshotWriter:
    """Held by the leader of each team.

    Leaders never wait for each other: each leaves a receipt in the job's store, and whichever
    finishes last writes the marker. No process group is involved, so none can deadlock.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        record: RunRecord,
        vocabulary: Vocabulary | None,
        job_teams: range,
        team: int,
        store: Store,
        source_files: SourceFiles | None = None,
    ) -> None:
        """`team` counts within the job."""
        self.run, self.keep, self.record = config.output_dir, config.keep, record
        self.vocabulary, self.job_teams, self.team, self.store = vocabulary, job_teams, team, store
        self.source_files = source_files
        self._buffers: dict[tuple[Kind, str], Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._pending: Future[None] | None = None

    def save(self, state: TrainState, part: Part) -> None:
        """Copy `part` to host memory and return. The previous write must finish first."""
        self.wait()
        copy = {
            kind: {name: self._to_host(kind, name, tensor) for name, tensor in tensors.items()}
            for kind, tensors in part.items()
        }
        if not all(tensor.is_cpu for tensor in part["model"].values()):
            torch.accelerator.synchronize()
        self._pending = self._thread.submit(self._write, state, copy)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that has not."""
        if not self.busy:
            self.wait()

    def _to_host(self, kind: Kind, name: str, tensor: Tensor) -> Tensor:
        tensor = whole(tensor)
        if (kind, name) not in self._buffers:
            self._buffers[kind, name] = torch.empty(
                tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda
            )
        return self._buffers[kind, name].copy_(tensor, non_blocking=True)

    def _write(self, state: TrainState, part: Part) -> None:
        folder = snapshot_folder(self.run, state.step)
        for name, tensor in part["model"].items():
            if not np.isfinite(tensor.numpy()).all():
                raise InputError(
                    f"team {self.team}'s {name} is not finite at step {state.step}, so no "
                    "snapshot was written; resume with a lower --learning_rate"
                )
        paths = {kind: folder / part_name(self.team, kind) for kind in part}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / UNFINISHED).touch()
            for kind, path in paths.items():
                with atomic(path) as scratch:
                    save_file(dict(part[kind]), scratch)
            with suppress(OSError):  # Whatever has become of the metrics, the snapshot counts.
                sync(metrics_path(self.run, self.job_teams[self.team]))
            files = {path.name: describe_file(path) for path in paths.values()}
            receipt = files, int(part["state"]["loss_scale.skipped_in_a_row"])
            key = f"snapshot/{state.step}"
            self.store.set(f"{key}/{self.team}", json.dumps(receipt))
            if self.store.add(key, 1) == len(self.job_teams):
                self._commit(folder, state, key)
        except OSError as error:
            if not (folder / MARKER).exists():
                for path in paths.values():
                    path.unlink(missing_ok=True)
            raise InputError(
                f"cannot write {folder}: {error.strerror}. Earlier snapshots are whole; "
                "make room or mend the folder, then run the same command again"
            ) from error

    def _commit(self, folder: Path, state: TrainState, key: str) -> None:
        teams = range(len(self.job_teams))
        receipts = [json.loads(self.store.get(f"{key}/{team}")) for team in teams]
        files = {name: about for own, _ in receipts for name, about in own.items()}
        if vocabulary := self.vocabulary:
            vocabulary.write(folder)
            written = (name for name in VOCABULARY_FILES if (folder / name).exists())
            files |= {name: describe_file(folder / name) for name in written}
        if self.source_files:
            self.source_files.write(folder)
            files[SOURCE_FILE] = describe_file(folder / SOURCE_FILE)
        sync(folder.parent)
        Snapshot(folder, state, *self.record, files).commit()
        last_finite_step = state.step - max(skipped for _, skipped in receipts)
        prune(self.run, self.keep, last_finite_step)


def lend_shards(part: Part) -> None:
    """What a team's other ranks do while the leader saves: join each tensor, one at a time."""
    for tensors in part.values():
        for tensor in tensors.values():
            whole(tensor)
