"""Writing a team's part of each snapshot in the background."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import Store

from codistill.checkpoint.cleanup import prune
from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.mirror import announce
from codistill.checkpoint.snapshot import (
    KINDS,
    MARKER,
    UNFINISHED,
    Kind,
    Losses,
    RunRecord,
    Snapshot,
    TrainState,
    describe_file,
    part_name,
    snapshot_folder,
)
from codistill.checkpoint.source import SOURCE_FILE, SourceFiles
from codistill.checkpoint.streamed import save_streamed
from codistill.data.tokenizer.vocabulary import VOCABULARY_FILES, Vocabulary
from codistill.distributed.dtensor import whole
from codistill.errors import InputError
from codistill.metrics.jsonl import metrics_path
from codistill.storage.local import atomic, remove_scratch, sync

Part = Mapping[Kind, Mapping[str, Tensor]]
_PINNED_BLOCK = 1 << 26
_SKIPPED = "loss_scale.skipped_in_a_row"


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
        streams: bool = False,
    ) -> None:
        """`team` counts within the job.

        A writer that `streams` holds one whole tensor at a time, so training waits for the disk.
        """
        self.run, self.keep, self.record = config.output_dir, config.keep, record
        self.vocabulary, self.job_teams, self.team, self.store = vocabulary, job_teams, team, store
        self.source_files, self.mirrored = source_files, config.url is not None
        self.streams = streams
        self._buffers: dict[tuple[Kind, str], Tensor] = {}
        self._pinned = torch.empty(0, dtype=torch.uint8)
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._pending: Future[None] | None = None

    def save(self, state: TrainState, part: Part, losses: Losses) -> None:
        """Copy `part` to host memory, or stream it, and return. Any earlier write ends first."""
        self.wait()
        if self.streams:
            self._stream(state, part)
            skipped = int(part["state"][_SKIPPED])
            self._pending = self._thread.submit(self._hand_in, state, skipped, losses)
            return
        copy = {
            kind: {name: self._to_host(kind, name, tensor) for name, tensor in tensors.items()}
            for kind, tensors in part.items()
        }
        if not all(tensor.is_cpu for tensor in part["model"].values()):
            torch.accelerator.synchronize()
        self._pending = self._thread.submit(self._write, state, copy, losses)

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
            self._buffers[kind, name] = self._host_memory(tensor)
        return self._buffers[kind, name].copy_(tensor, non_blocking=True)

    def _host_memory(self, like: Tensor) -> Tensor:
        """torch rounds pinned memory up to a power of two, so tensors share such blocks."""
        if not like.is_cuda:
            return torch.empty(like.shape, dtype=like.dtype)
        size = like.nbytes + -like.nbytes % 64
        if size > len(self._pinned):
            block = max(_PINNED_BLOCK, 1 << (size - 1).bit_length())
            self._pinned = torch.empty(block, dtype=torch.uint8, pin_memory=True)
        own, self._pinned = self._pinned[: like.nbytes], self._pinned[size:]
        return own.view(like.dtype).view(like.shape)

    def _write(self, state: TrainState, part: Part, losses: Losses) -> None:
        for name, tensor in part["model"].items():
            self._check_finite(state, name, tensor)
        with self._writing(state) as paths:
            for kind, path in paths.items():
                with atomic(path) as scratch:
                    save_file(dict(part[kind]), scratch)
        self._hand_in(state, int(part["state"][_SKIPPED]), losses)

    def _stream(self, state: TrainState, part: Part) -> None:
        def joined(kind: Kind, name: str) -> Tensor:
            tensor = whole(part[kind][name]).detach().cpu()
            if kind == "model":
                self._check_finite(state, name, tensor)
            return tensor

        with self._writing(state) as paths:
            for kind in part:  # In the order of `lend_shards`.
                with atomic(paths[kind]) as scratch:
                    save_streamed(part[kind], scratch, partial(joined, kind))

    def _check_finite(self, state: TrainState, name: str, tensor: Tensor) -> None:
        if not np.isfinite(tensor.numpy()).all():
            raise InputError(
                f"team {self.team}'s {name} is not finite at step {state.step}, so no "
                "snapshot was written; resume with a lower --learning_rate"
            )

    @contextmanager
    def _writing(self, state: TrainState) -> Iterator[dict[Kind, Path]]:
        """Yield the paths of the team's files, which go again if the disk fails."""
        folder = snapshot_folder(self.run, state.step)
        paths = {kind: folder / part_name(self.team, kind) for kind in KINDS}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / UNFINISHED).touch()
            yield paths
        except OSError as error:
            if not (folder / MARKER).exists():
                for path in paths.values():
                    remove_scratch(path)
            raise InputError(
                f"cannot write {folder}: {error.strerror}. Earlier snapshots are whole; "
                "make room or mend the folder, then run the same command again"
            ) from error

    def _hand_in(self, state: TrainState, skipped: int, losses: Losses) -> None:
        """Leave the receipt for the team's files, and commit the snapshot if it is the last."""
        with self._writing(state) as paths:
            with suppress(OSError):  # Whatever has become of the metrics, the snapshot counts.
                sync(metrics_path(self.run, self.job_teams[self.team]))
            files = {path.name: describe_file(path) for path in paths.values()}
            key = f"snapshot/{state.step}"
            self.store.set(f"{key}/{self.team}", json.dumps((files, skipped, losses)))
            if self.store.add(key, 1) == len(self.job_teams):
                self._commit(snapshot_folder(self.run, state.step), state, key)

    def _commit(self, folder: Path, state: TrainState, key: str) -> None:
        teams = range(len(self.job_teams))
        receipts = [json.loads(self.store.get(f"{key}/{team}")) for team in teams]
        files = {name: about for own, _, _ in receipts for name, about in own.items()}
        if vocabulary := self.vocabulary:
            vocabulary.write(folder)
            written = (name for name in VOCABULARY_FILES if (folder / name).exists())
            files |= {name: describe_file(folder / name) for name in written}
        if self.source_files:
            self.source_files.write(folder)
            files[SOURCE_FILE] = describe_file(folder / SOURCE_FILE)
        sync(folder.parent)
        losses = [Losses(*own) for _, _, own in receipts]
        snapshot = Snapshot(
            folder,
            state,
            *self.record,
            files,
            eval_losses=[each.eval_loss for each in losses],
            eval_rows=losses[0].eval_rows,
            batch_losses=[each.batch_loss for each in losses],
        )
        snapshot.commit()
        last_finite_step = state.step - max(skipped for _, skipped, _ in receipts)
        if self.mirrored:  # Only the mirror knows which have been uploaded.
            announce(self.store, snapshot, last_finite_step)
        else:
            prune(self.run, self.keep, last_finite_step)


def lend_shards(part: Part) -> None:
    """What a team's other ranks do while the leader saves: join each tensor, one at a time."""
    for tensors in part.values():
        for tensor in tensors.values():
            whole(tensor)
