"""What a snapshot is on disk: a part for each team, and one marker that commits them all."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor

from codistill.checkpoint.huggingface import read_safetensors
from codistill.checkpoint.migrate import migrated
from codistill.checkpoint.source import SOURCE_FILE
from codistill.data.tokenizer.vocabulary import VOCABULARY_FILES
from codistill.errors import InputError
from codistill.models.config import BertConfig, parse_config
from codistill.models.families import TaskShape
from codistill.optim.config import ScheduleConfig
from codistill.options.fields import build
from codistill.storage.files import read_json
from codistill.storage.local import write_json
from codistill.storage.store import Store

FORMAT_VERSION = 2
RUN_RECORD = "run.json"
START_RECORD = "exchange-start.json"
"""How a team that is its own job began, by which it knows its `--exchange_dir`."""
MARKER = "snapshot.json"
UNFINISHED = ".unfinished"
"""In a folder that is being written or removed. It tells that from one that lost its marker."""
RUN_FILES = (
    RUN_RECORD,
    START_RECORD,
    "metrics.*.jsonl",
    MARKER,
    *(f"snapshots/step-*/{name}" for name in (MARKER, UNFINISHED, *VOCABULARY_FILES)),
)
"""What is downloaded of a run in a store before any of its snapshots is chosen."""

_TASK = "task_shape"

Kind = Literal["model", "state"]
KINDS: tuple[Kind, ...] = ("model", "state")


class DamagedSnapshotError(InputError):
    """A snapshot is partial, or is not what was written."""


@dataclass(frozen=True)
class TrainState:
    """How far a run has come. With the settings, it fixes every later batch, mask and rate."""

    seed: int
    phase: int = 1
    phase_start: int = 0
    """The steps of earlier phases."""
    step: int = 0
    """Steps completed, across phases."""
    samples: int = 0
    """Sequences that each team has taken in this phase."""

    def advanced(self, batch_size: int) -> Self:
        return dataclasses.replace(self, step=self.step + 1, samples=self.samples + batch_size)

    @property
    def phase_step(self) -> int:
        return self.step - self.phase_start


class Losses(NamedTuple):
    """One team's share of the fields of `Snapshot` that have these names."""

    eval_loss: float | None = None
    eval_rows: int | None = None
    batch_loss: float | None = None


class RunRecord(NamedTuple):
    settings: dict[str, Any]
    """What decides the run's course: some of the options, and the models, data and teacher."""
    options: dict[str, Any]
    """All of the job's."""


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    position: TrainState
    settings: dict[str, Any]
    options: dict[str, Any]
    files: dict[str, dict[str, Any]]
    """Each file's size and checksum."""
    _: KW_ONLY
    eval_losses: list[float | None] = field(default_factory=list)
    """Each team's held-out loss, if it was evaluated at this step."""
    eval_rows: int | None = None
    """A checksum of the held-out rows. Only losses on the same rows can be compared."""
    batch_losses: list[float | None] = field(default_factory=list)
    """Each team's loss on its last batch, after the update. It shows a divergence at once."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MARKER).exists():
            state = "partial" if is_partial(folder) else "damaged"
            raise DamagedSnapshotError(f"{folder} is {state}: it has no {MARKER}")
        try:
            marker = read_json(folder / MARKER)
        except InputError as error:
            raise DamagedSnapshotError(f"{folder} is damaged: {error}") from error
        if isinstance(marker.get("format"), int) and marker["format"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format {marker['format']}; upgrade codistill to read it"
            )
        if marker.pop("sha256", None) != _digest(marker):
            raise DamagedSnapshotError(f"{folder} is damaged: {MARKER} fails its checksum")
        position = TrainState(**marker["position"])
        losses = {k: marker[k] for k in ("eval_losses", "eval_rows", "batch_losses") if k in marker}
        stored = marker["settings"], marker["options"], marker["files"]
        return cls(folder, position, *stored, **losses)

    def commit(self) -> None:
        marker = {"format": FORMAT_VERSION} | dataclasses.asdict(self)
        del marker["folder"]
        write_json(self.folder / MARKER, marker | {"sha256": _digest(marker)})
        Store(self.folder).remove(UNFINISHED)

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def run(self) -> Path:
        return self.folder.parent.parent

    @property
    def num_teams(self) -> int:
        """How many it holds. A team that is its own job is the only one in its snapshots."""
        return 1 if self.settings.get("team_index") is not None else self.settings["num_teams"]

    def config(self, team: int) -> BertConfig:
        every = self.settings.get("models") if self.num_teams > 1 else None
        return stored_config(every[team] if every else self.settings["model"], str(self.folder))

    @property
    def finished(self) -> bool:
        """Whether it ends its phase."""
        return self.position.phase_step >= self.settings["max_steps"]

    @property
    def flat_steps(self) -> range | None:
        return build(ScheduleConfig, migrated(self.settings)).flat_steps

    def needed_files(self, teams: Iterable[int], kinds: Iterable[Kind] = KINDS) -> list[str]:
        parts = [part_name(team, kind) for team in sorted(set(teams)) for kind in kinds]
        return parts + [name for name in (*VOCABULARY_FILES, SOURCE_FILE) if name in self.files]

    def fault(self, name: str) -> str | None:
        """What is wrong with one of the files, if anything."""
        try:
            intact = describe_file(self.folder / name) == self.files[name]
        except OSError as error:
            return f"{self.folder} is damaged: cannot read {name} ({error.strerror})"
        return None if intact else f"{self.folder} is damaged: {name} fails its checksum"

    def read(self, team: int, kind: Kind) -> dict[str, Tensor]:
        return read_safetensors(self.folder / part_name(team, kind))


def is_partial(folder: Path) -> bool:
    """Whether a job is writing or removing this snapshot, or was killed while it did."""
    if (folder / MARKER).exists():
        return False
    if (folder / UNFINISHED).exists() or not any(folder.glob("*.safetensors")):
        return True
    # The tokenizer is written last, so a snapshot that has merely lost its marker still has it.
    return not any((folder / name).exists() for name in VOCABULARY_FILES)


def part_name(team: int, kind: Kind) -> str:
    return f"team.{team}.{kind}.safetensors"


def config_setting(config: BertConfig) -> dict[str, Any]:
    """A model as a snapshot's settings hold it."""
    values = {key: value for key, value in config.to_json().items() if key != "architectures"}
    return values | ({_TASK: json.loads(json.dumps(config.task))} if config.task else {})


def stored_config(setting: dict[str, Any], origin: str) -> BertConfig:
    config = parse_config({key: setting[key] for key in setting if key != _TASK}, origin)
    task = TaskShape.parse(setting[_TASK]) if _TASK in setting else None
    return dataclasses.replace(config, task=task)


def snapshot_name(step: int) -> str:
    return f"snapshots/step-{step:08d}"


def step_of(name: str) -> int | None:
    """The step of the snapshot whose folder has this name, if it is a snapshot's."""
    found = re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name)
    return int(found[1]) if found else None


def snapshot_folder(run: Path, step: int) -> Path:
    return run / snapshot_name(step)


def snapshot_folders(run: Path) -> dict[int, Path]:
    """Every snapshot's folder by step, newest first, whether or not it is whole."""
    paths = run.glob("snapshots/step-*")
    found = {step: path for path in paths if (step := step_of(path.name)) is not None}
    return dict(sorted(found.items(), reverse=True))


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": digest}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
