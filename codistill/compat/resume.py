"""An older trainer's output folder, read as if it were a snapshot. Its files are never changed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from codistill.checkpoint.config import CheckpointConfig
from codistill.checkpoint.huggingface import match_weights
from codistill.checkpoint.search import committed
from codistill.checkpoint.snapshot import Kind, Snapshot, TrainState, config_setting
from codistill.codistillation.config import DistillConfig
from codistill.compat.checkpoint import Checkpoint, checkpoint_files
from codistill.compat.loading import LegacyHints
from codistill.compat.names import from_legacy
from codistill.compat.tensorflow import find_prefix
from codistill.errors import InputError, abridged
from codistill.models.config import BertConfig


@dataclass(frozen=True)
class LegacySnapshot(Snapshot):
    paths: tuple[Path, ...]
    has_peer: bool
    """Before its first swap, pfnet's trainer saves a peer that was never trained."""

    @property
    def name(self) -> str:
        return " and ".join(map(str, self.paths))

    def read(self, team: int, kind: Kind) -> dict[str, Tensor]:
        checkpoint, config = Checkpoint(self.paths[team]), self.config(team)
        if kind == "model":
            return _complete(checkpoint.weights(), config, checkpoint.path)
        state = optimizer_state(checkpoint, config)
        state["codistiller.steps"] = torch.tensor(self.position.step)
        if self.has_peer and checkpoint.peer:
            peer = _complete(checkpoint.peer, config, checkpoint.path)
            state |= {f"codistiller.peer.{1 - team}.{name}": t for name, t in peer.items()}
        return state


def optimizer_state(checkpoint: Checkpoint, config: BertConfig) -> dict[str, Tensor]:
    try:
        updates, *moments = checkpoint.moments()
    except InputError as error:
        raise InputError(
            f"{error}. To take the weights alone, give it as --init_checkpoint to a new "
            "--output_dir, without --resume_from_checkpoint"
        ) from None
    state = {"optimizer.step": torch.tensor(float(updates))}
    for key, values in zip(("exp_avg", "exp_avg_sq"), moments, strict=True):
        ours = _complete(values, config, checkpoint.path)
        state |= {f"optimizer.{key}.{name}": tensor for name, tensor in ours.items()}
    return state


def initial_moments(origin: Path, config: BertConfig) -> dict[str, Tensor]:
    """Those of an `--init_checkpoint`, if it is a file that has any."""
    if not origin.is_file() or find_prefix(origin):
        return {}
    checkpoint = Checkpoint(origin)
    return optimizer_state(checkpoint, config) if checkpoint.contents.get("optimizer") else {}


@dataclass(frozen=True)
class LegacyResume:
    """What the command line must supply, since those trainers' files do not hold it."""

    hints: LegacyHints
    checkpoint: CheckpointConfig
    distill: DistillConfig
    prefix: str | None
    seed: int
    batch_size: int
    max_steps: int

    def find(self, folder: Path, step: int | None) -> tuple[Snapshot, list[str]] | None:
        """The newest step that every team has a readable file of, unless we have a snapshot."""
        found = checkpoint_files(folder, self.prefix)
        if not found or step not in (None, *dict(found)):
            return None
        ours = (each.position for each in committed(folder))
        if any(at.phase <= self.checkpoint.phase and step in (None, at.step) for at in ours):
            return None
        teams, faults = range(1 + max(max(files) for _, files in found)), []
        for count, files in (each for each in found if step in (None, each[0])):
            try:
                if absent := abridged(str(team) for team in teams if team not in files):
                    raise InputError(f"{min(files.values())} has no twin for team {absent}")
                checkpoints = [Checkpoint(files[team]) for team in teams]
            except InputError as error:
                faults.append(str(error))
            else:
                notes = [f"{fault}; passing over it" for fault in faults]
                return self._as_snapshot(checkpoints, count, notes.append), notes
        raise InputError(
            f"{faults[0]}, and there is no other to resume from; use a new --output_dir"
        )

    def _as_snapshot(
        self, checkpoints: list[Checkpoint], count: int, report: Callable[[str], None]
    ) -> LegacySnapshot:
        first, paths = checkpoints[0], tuple(checkpoint.path for checkpoint in checkpoints)
        config = self.hints.config(first.path, first.model)
        for checkpoint in checkpoints:
            _complete(checkpoint.model, config, checkpoint.path, report)
            updates = int(optimizer_state(checkpoint, config)["optimizer.step"])

        step = updates if first.path.name.startswith("phase") else count  # MLPerf's count samples.
        end = self.checkpoint.phase1_end_step if self.checkpoint.phase2 else None
        phase, start = (2, end) if end is not None and step > end else (1, 0)
        state = TrainState(self.seed, phase, start, step, (step - start) * self.batch_size)
        steps = self.max_steps if phase == self.checkpoint.phase else step  # The file does not say.
        settings = {"num_teams": len(paths), "max_steps": steps, "model": config_setting(config)}
        every = self.distill.every
        has_peer = -(-self.distill.burnin_steps // every) * every < step and len(paths) == 2
        return LegacySnapshot(first.path.parent, state, settings, {}, {}, paths, has_peer)


def _complete(
    tensors: dict[str, Tensor],
    config: BertConfig,
    path: Path,
    report: Callable[[str], None] | None = None,
) -> dict[str, Tensor]:
    ours, missing, unused = match_weights(from_legacy(tensors, config), config, str(path))
    if unused and report:
        report(f"{path} holds weights that are not used: {abridged(unused, 8)}")
    if missing:
        raise InputError(f"cannot resume from {path}, which lacks {abridged(missing)}")
    return ours
