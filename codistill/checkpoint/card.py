"""The model card of an export: its base, data, command and scores, and nothing private."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self

from codistill.checkpoint.choosing import Pick
from codistill.checkpoint.loading import SavedModel
from codistill.errors import abridged, logger
from codistill.storage.copies import fetch
from codistill.storage.files import read_json
from codistill.storage.hub import locate
from codistill.storage.local import write_text
from codistill.storage.urls import is_url

_FILE = "README.md"
_RECORD = re.compile(r"^<!-- codistill: (.*) -->$", re.MULTILINE)
"""The card's facts, from which a later export takes them."""
_DATA = ("text", "input_file", "train_file", "eval_file", "eval_dir")
_COMMA_LISTS = ("input_file", "eval_dir")
_SCHEDULE = ("max_steps", "train_batch_size", "learning_rate", "seed")
_MAIN_FLAGS = {
    "distill": ("num_layers", "hidden_size", *_DATA, *_SCHEDULE),
    "train": (
        *("recipe", "config_file", "init_checkpoint", "teacher", "init_teacher_layers", *_DATA),
        *("num_teams", "online_distillation", "diloco_steps", "optimizer", *_SCHEDULE),
    ),
}
"""A run's other options stay in its snapshots."""
_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "fill-mask",
}


class Scores(NamedTuple):
    values: Mapping[str, Any]
    """By the metric's name. Whatever is not a finite number is left out."""
    on: str
    """Words that complete "measured on". Pass any file's name through `public_name`."""


@dataclass(frozen=True)
class Card:
    """Facts that are fit to publish. Make one with `of_command` or `of_model`."""

    base: str | None
    base_on_hub: bool
    data: list[str]
    command: str
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """By what they were measured on."""

    @classmethod
    def of_command(
        cls, command: str, base: object, data: Iterable[object], flags: Mapping[str, Any]
    ) -> Self:
        """`base` and `data` are as the user gave them, and `flags` has values by flag name."""
        name = public_name(base) if base else None
        words = ["codistill", command, *([name] if name and command != "train" else [])]
        for flag, value in flags.items():
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no_{flag}")
            elif flag not in ("model", "output_dir") and (names := _names(flag, value)):
                words += [f"--{flag}", *([",".join(names)] if flag in _COMMA_LISTS else names)]
        files = list(dict.fromkeys(public_name(each) for each in data if each))
        return cls(name, _on_hub(str(base)), files, shlex.join(words))

    @classmethod
    def of_model(cls, saved: SavedModel) -> Self:
        """A run's facts come from its snapshot, and an earlier export's from its card."""
        if saved.pick:
            return cls._of_run(saved.pick)
        return cls._earlier(saved.origin) or cls.of_command("export", saved.origin, [], {})

    def scored(self, *scores: Scores) -> Self:
        found = dict(self.scores)
        for values, on in scores:
            numbers = {
                _public_words(name): round(float(value), 4)
                for name, value in values.items()
                if isinstance(value, Real) and math.isfinite(value)
            }
            if numbers:
                found[_public_words(on)] = found.get(_public_words(on), {}) | numbers
        return replace(self, scores=found)

    @classmethod
    def _of_run(cls, pick: Pick) -> Self:
        options = pick.choice.snapshot.options
        command = "distill" if "num_layers" in options else "train"
        flags = {name: options[name] for name in _MAIN_FLAGS[command] if options.get(name)}
        base = flags.get("init_checkpoint") or options.get("teacher")
        data = [each for name in _DATA for each in _names(name, flags.get(name))]
        loss = Scores({"loss": pick.choice.eval_loss}, f"held-out data at step {pick.step}")
        return cls.of_command(command, base, data, flags).scored(loss)

    @classmethod
    def _earlier(cls, origin: str) -> Self | None:
        folder = locate(origin) if is_url(origin) else Path(origin).expanduser()
        fetch(folder, [_FILE])
        path = folder / _FILE
        if not (path.is_file() and (found := _RECORD.search(path.read_text("utf-8", "replace")))):
            return None
        try:
            card = cls(**json.loads(found[1]))
            scores = [Scores(values, on) for on, values in card.scores.items()]
            data, command = list(map(_printable, card.data)), _printable(card.command)
            base = _printable(card.base) if card.base else None
            return cls(base, card.base_on_hub, data, command).scored(*scores)
        except (ValueError, TypeError, AttributeError):
            logger.warning(f"the record in {path} is damaged, so the new card lacks its facts")
            return None


def write_card(folder: Path, card: Card, more: Sequence[str] = ()) -> None:
    """Add README.md to a model's folder. `more` has paragraphs that a later export will drop."""
    config = read_json(folder / "config.json")
    library, task = _usage(folder, config)
    front: dict[str, Any] = {"library_name": library, "pipeline_tag": task, "tags": ["codistill"]}
    if card.base_on_hub:
        front["base_model"] = card.base
    if card.scores:
        results = [_result(task, on, values) for on, values in card.scores.items()]
        front["model-index"] = [{"name": "model", "results": results}]
    # JSON is also YAML, and it quotes every string.
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in front.items()]

    labels = config.get("id2label") if task.endswith("classification") else None
    facts = {
        "Architecture": _code(str(config.get("model_type"))) + _shape(config),
        "Base": _code(card.base) if card.base else "none, since it began from random weights",
        "Data": abridged(map(_code, card.data), most=20),
        "Labels": abridged((_code(str(each)) for each in (labels or {}).values()), most=100),
    }
    paragraphs = [
        "\n".join(["---", *lines, "---"]),
        "# Model card",
        f"This is a model for {task.replace('-', ' ')}, which loads in {library}.",
        "\n".join(f"- {name}: {text}" for name, text in facts.items() if text),
        "## Command",
        "These are its main flags. Files and folders appear under their last names only.",
        f"    {card.command}",
        "## Scores",
    ]
    for on, values in card.scores.items():
        rows = (f"- {_code(name)}: {value:g}" for name, value in values.items())
        paragraphs += [f"Measured on {_code(on)}:", "\n".join(rows)]
    if not card.scores:
        paragraphs.append("None were measured.")
    record = json.dumps(asdict(card)).replace("<", r"\u003c").replace(">", r"\u003e")
    paragraphs += [*more, f"<!-- codistill: {record} -->"]
    write_text(folder / _FILE, "\n\n".join(paragraphs) + "\n")


def public_name(source: object) -> str:
    """A name on Hugging Face as it is, and of a path or a URL only its last name."""
    text = str(source)
    if _on_hub(text):
        return text
    if is_url(text):
        text = re.sub(r"^.*?:/+(.*@)?[^/]*", "", re.split("[?#]", text)[0])
    text = text.replace("\\", "/").rstrip("/")
    is_home = text == str(Path.home()) or re.fullmatch(r"~[^/]*|(.*/)?(home|Users)/[^/]*", text)
    return "..." if is_home else _printable(text.rpartition("/")[2]) or "..."


def _on_hub(name: str) -> bool:
    """A relative path looks like such a name, so only a model in the hub's cache counts."""
    try:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(name, "config.json")
        return isinstance(cached, str) and not Path(name).exists()
    except (ImportError, ValueError, OSError):
        return False


def _names(flag: str, value: Any) -> list[str]:
    if flag in _COMMA_LISTS and isinstance(value, str):
        value = value.split(",")
    several = value if isinstance(value, list | tuple) else [value]
    return [public_name(each) for each in several if each is not None]


def _public_words(text: str) -> str:
    return _printable(re.sub(r"\S*[/\\]\S*", lambda path: public_name(path[0]), text))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _code(text: str) -> str:
    """A code span, inside which Markdown and HTML mean nothing."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text or not text)
    return f"{ticks}{space}{_printable(text)}{space}{ticks}"


def _usage(folder: Path, config: Mapping[str, Any]) -> tuple[str, str]:
    """The library that loads the model, and the hub's name for its task."""
    classes = str(config.get("architectures"))
    task = next((task for end, task in _TASKS.items() if end in classes), "feature-extraction")
    if not (folder / "modules.json").exists():
        return "transformers", task
    ranks = task == "text-classification"
    return "sentence-transformers", "text-ranking" if ranks else "sentence-similarity"


def _shape(config: Mapping[str, Any]) -> str:
    layers = config.get("num_hidden_layers", config.get("n_layers"))
    width = config.get("hidden_size", config.get("dim"))
    return f", with depth {layers} and width {width}" if layers and width else ""


def _result(task: str, on: str, values: Mapping[str, float]) -> dict[str, Any]:
    metrics = [{"type": name, "value": value} for name, value in values.items()]
    return {"task": {"type": task}, "dataset": {"name": on, "type": "unknown"}, "metrics": metrics}
