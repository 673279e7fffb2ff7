"""Opening a trained model, wherever it is kept."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from codistill.checkpoint.choosing import Pick, picks
from codistill.checkpoint.huggingface import match_weights, read_folder
from codistill.checkpoint.search import candidates
from codistill.checkpoint.source import SourceFiles
from codistill.checkpoint.task_head import TaskHead
from codistill.checkpoint.task_model import embedder_shape, published, with_head
from codistill.data.tokenizer.finding import find_vocabulary
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.distributed.dtensor import fill_weights
from codistill.errors import InputError
from codistill.models.base import Bert
from codistill.models.build import allocate, build_blank_model, build_meta_model
from codistill.models.config import BertConfig
from codistill.models.digest import fingerprint
from codistill.models.families import ModernConfig, TaskShape
from codistill.storage.hub import locate

_MOST_MAPPED_BYTES = 64 << 20


@dataclass(frozen=True)
class SavedModel:
    origin: str
    config: BertConfig
    weights: dict[str, Tensor]
    """All that were saved. Those for which our models have no place keep their own names."""
    vocabulary: Vocabulary | None
    source_files: SourceFiles = field(default_factory=SourceFiles)
    pick: Pick | None = None
    """Which of a run's models it is."""

    def __str__(self) -> str:
        return f"{self.origin} ({self.pick})" if self.pick else self.origin

    @cached_property
    def task_head(self) -> TaskHead | None:
        return TaskHead.find(self.weights, self.source_files.config)

    @cached_property
    def lacking_heads(self) -> set[str]:
        """The pretraining heads that its config has, but that were not saved whole."""
        model = build_meta_model(self.config)
        missing = match_weights(self.weights, self.config, self.origin)[1]
        lacking = {head for name in missing if (head := model.head_of(name))}
        if self.task_head and isinstance(self.config, ModernConfig):
            lacking.add("mlm")  # Its classifier has taken over that head's layers.
        return lacking

    def fitted(self, config: BertConfig) -> dict[str, Tensor]:
        """The weights that `config`'s model takes."""
        return match_weights(self.weights, config, self.origin)[0]

    def left_over(self, config: BertConfig) -> dict[str, Tensor]:
        """The weights for which `config`'s model has no place."""
        names = match_weights(self.weights, config, self.origin)[2]
        return {name: self.weights[name] for name in names}

    def without_task_head(self) -> Self:
        names = self.task_head.names if self.task_head else ()
        if not names:
            return self
        weights = {name: weight for name, weight in self.weights.items() if name not in names}
        return dataclasses.replace(
            self, weights=weights, source_files=self.source_files.without_task()
        )

    def with_task(self, task: TaskShape) -> Self:
        """With that head in place of those for pretraining, as far as its weights were saved."""
        config = dataclasses.replace(self.config.without_next_sentence(), task=task)
        weights = with_head(config, self.weights, self.source_files)
        return dataclasses.replace(self, config=config, weights=weights)

    def own_task(self) -> TaskShape:
        """That of its classifier. Any other model is taken for an embedder."""
        head, values = self.task_head, self.source_files.config
        if head is None:
            return embedder_shape(self.source_files, self.config.hidden_size, self.origin)
        if not head.labels:
            raise InputError(f"{self.origin} is {head}, which is not supported")
        count, problem = len(head.labels), values.get("problem_type")
        shape = TaskShape("classes", count)
        if head.purpose == "ForTokenClassification":
            return shape._replace(kind="tags")
        if isinstance(self.config, ModernConfig):
            shape = shape._replace(pooling=(values.get("classifier_pooling", "cls"),))
        if problem == "regression":
            return shape._replace(kind="scores")
        if count == 1 or problem == "multi_label_classification":
            return shape._replace(kind="odds")
        return shape

    def published(self) -> Self:
        """The inverse of `with_task`."""
        config, weights, source = published(self.config, self.weights, self.source_files)
        return dataclasses.replace(self, config=config, weights=weights, source_files=source)

    def digest(self) -> str:
        """It is the same for the same weights, whatever files they came from."""
        return fingerprint(self.stream(sorted(self.fitted(self.config)), self.config))

    def blank(self, needs_head: bool = True) -> Bert:
        """The model for inference, without any head that was not saved, and with no weights yet.

        Unless it `needs_head`, it may be a bare encoder, whose `heads` are empty.
        """
        if "mlm" in self.lacking_heads and needs_head:
            instead = f" (it is {self.task_head})" if self.task_head else ""
            raise InputError(
                f"{self.origin} has no masked-LM head{instead}, so it predicts nothing"
            )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # An unsaved part is the same every time.
            model = build_blank_model(self.config)
        for head in [head for head in model.heads if self.lacking_heads & {head, "mlm"}]:
            model.remove_head(head)
        return model.eval()

    def model(self, needs_head: bool = True) -> Bert:
        """As `blank`, but on the CPU and with its weights."""
        model = allocate(self.blank(needs_head), "cpu")
        # Copied, because a mapped file that someone rewrites would change or kill the job.
        model.load_state_dict(self.fitted(self.config), strict=False)
        return model

    def stream(self, names: Iterable[str], config: BertConfig) -> Iterator[tuple[str, Tensor]]:
        """Those of `names` that are saved, for `config`'s model. Copy what you need of each.

        A page of a mapped file counts as the process's memory from its first reading until the
        file is unmapped. So the file is mapped afresh every so often.
        """
        weights, seen = {}, math.inf
        for name in names:
            if seen > _MOST_MAPPED_BYTES:
                mapped = self.weights
                mapped = mapped.map_again() if isinstance(mapped, _MappedWeights) else mapped
                weights, seen = match_weights(mapped, config, self.origin)[0], 0
            if name in weights:
                seen += weights[name].nbytes
                yield name, weights[name]

    def load_into(self, model: Bert) -> None:
        """Read only the weights that `model` has, and of a split one only this rank's part."""
        fill_weights(model, self.stream(model.state_dict(), model.config))


class _MappedWeights(dict[str, Tensor]):
    """Views of safetensors files, which cost nothing until they are read."""

    def __init__(
        self, weights: dict[str, Tensor], map_again: Callable[[], dict[str, Tensor]]
    ) -> None:
        super().__init__(weights)
        self.map_again = map_again


def _folder_weights(folder: Path) -> dict[str, Tensor]:
    return read_folder(folder)[1]


def open_model(
    source: str,
    team: int | None = None,
    step: int | None = None,
    any_team: bool = False,
    prefer: Callable[[SavedModel], bool] | None = None,
) -> SavedModel:
    """Open a run, a snapshot, or a Hugging Face folder or name.

    Of a run it takes the best team and step, unless they are given, or one of its models passes
    `prefer`. With `any_team`, a `team` past the run's last wraps round to its first.
    """
    path = locate(source)
    if not candidates(path) and (path / "config.json").exists():
        if not any_team:
            refuse_team_and_step(source, "a Hugging Face model", team, step)
        config, weights = read_folder(path)
        if config.unpadded and any(path.glob("model*.safetensors")):
            weights = _MappedWeights(weights, partial(_folder_weights, path))
        return SavedModel(
            source, config, weights, find_vocabulary(path), SourceFiles.of_model(path)
        )
    best = None
    for saved in map(_picked, picks(path, team, step, any_team)):
        if prefer is None or prefer(saved):
            return saved
        best = best or saved
    if best is None:
        raise InputError(
            f"{source} holds no model: expected a run's --output_dir with a whole snapshot, "
            "a Hugging Face folder with a config.json, or an older trainer's checkpoint"
        )
    return best


def refuse_team_and_step(source: str, kind: str, team: int | None, step: int | None) -> None:
    for flag, value in (("--team", team), ("--step", step)):
        if value is not None:
            raise InputError(f"{flag} chooses among a run's models, but {source} is {kind}")


def _picked(pick: Pick) -> SavedModel:
    snapshot, part, _ = pick.choice
    config, source = snapshot.config(part), SourceFiles.read(snapshot.folder)

    def read() -> dict[str, Tensor]:
        weights = snapshot.read(part, "model")
        if untrained := source.start.untrained_heads:
            head_of = build_meta_model(config).head_of
            weights = {
                name: each for name, each in weights.items() if head_of(name) not in untrained
            }
        return source.weights_of(part) | weights

    weights, vocabulary = _MappedWeights(read(), read), find_vocabulary(snapshot.folder)
    saved = SavedModel(str(snapshot.folder), config, weights, vocabulary, source, pick)
    return saved.published() if config.task else saved
