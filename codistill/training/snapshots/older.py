"""An older trainer's output folder, read as if it were a snapshot. Its files are never changed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from codistill.bert.config import BertConfig
from codistill.bert.older.checkpoint import Checkpoint, checkpoint_files
from codistill.bert.older.names import from_older
from codistill.bert.pretrained import match_weights
from codistill.errors import InputError, abridged
from codistill.training.options import TrainOptions
from codistill.training.saved import Given
from codistill.training.snapshots.format import Kind, Position, Snapshot, config_setting


@dataclass(frozen=True)
class OlderSnapshot(Snapshot):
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


def find_older(
    folder: Path, step: int | None, options: TrainOptions, report: Callable[[str], None]
) -> OlderSnapshot:
    """The newest step that every team has a readable file of. Later ones are reported."""
    found = checkpoint_files(folder, options.checkpoint_prefix)
    teams, faults = range(1 + max(max(files) for _, files in found)), []
    for count, files in (each for each in found if step in (None, each[0])):
        try:
            if absent := [str(team) for team in teams if team not in files]:
                raise InputError(f"{min(files.values())} has no twin for team {abridged(absent)}")
            checkpoints = [Checkpoint(files[team]) for team in teams]
        except InputError as error:
            faults.append(str(error))
            report(f"{error}; passing over it")
        else:
            return _as_snapshot(checkpoints, count, options, report)
    raise InputError(f"{faults[0]}, and there is no other to resume from; use a new --output_dir")


def _as_snapshot(
    checkpoints: list[Checkpoint], count: int, options: TrainOptions, report: Callable[[str], None]
) -> OlderSnapshot:
    first = checkpoints[0]
    given = Given(
        options.config_file, options.read_vocabulary(), untied=options.disable_weight_tying
    )
    config = given.config(first.path, first.model)
    for checkpoint in checkpoints:
        _complete(checkpoint.model, config, checkpoint.path, report)
        updates = int(optimizer_state(checkpoint, config)["optimizer.step"])

    step = updates if first.path.name.startswith("phase") else count  # MLPerf's count samples.
    end = options.phase1_end_step if options.phase2 else None
    phase, start = (2, end) if end is not None and step > end else (1, 0)
    position = Position(options.seed, phase, start, step, (step - start) * options.train_batch_size)
    steps = options.max_steps if phase == options.phase else step  # The file does not say.
    settings = {"num_teams": len(checkpoints), "max_steps": steps, "model": config_setting(config)}
    every = options.distillation_steps
    swapped = -(-options.burnin_steps // every) * every < step
    paths = tuple(checkpoint.path for checkpoint in checkpoints)
    has_peer = swapped and len(paths) == 2
    return OlderSnapshot(first.path.parent, position, settings, {}, {}, paths, has_peer)


def _complete(
    tensors: dict[str, Tensor],
    config: BertConfig,
    path: Path,
    report: Callable[[str], None] | None = None,
) -> dict[str, Tensor]:
    ours, missing, unused = match_weights(from_older(tensors, config), config, str(path))
    if unused and report:
        report(f"{path} holds weights that are not used: {abridged(unused, 8)}")
    if missing:
        raise InputError(f"cannot resume from {path}, which lacks {abridged(missing)}")
    return ours
