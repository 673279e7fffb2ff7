"""Finding the tasks in a folder, which has a subfolder for each."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from codistill.data.text.columns import ColumnError
from codistill.data.text.documents import walk
from codistill.data.text.records import TABLE_SUFFIXES
from codistill.errors import InputError, abridged, did_you_mean, logger
from codistill.experiments.minimal_pairs import MinimalPairs, read_pairs
from codistill.finetuning.config import QUICK_TASKS, SuiteConfig, TaskConfig
from codistill.finetuning.tasks import Task, read_task
from codistill.options.fields import build, fields, from_text, value_type
from codistill.storage.files import content_suffix, parse_text, read_text

Suite = dict[str, Task | MinimalPairs]

SETTINGS_FILE, SETTINGS_VERSION = "task.toml", 1
# The first of these words that any file's name has decides.
_ROLES = {"train_file": ("train",), "eval_file": ("dev", "val", "eval", "test")}


def read_suite(config: SuiteConfig) -> Suite:
    """Every task is read now, so that a fault in one shows before any work is done."""
    if not config.tasks.is_dir():
        raise InputError(f"--tasks {config.tasks} is not a folder")
    folders = [path for path in sorted(config.tasks.iterdir()) if path.is_dir() and _shown(path)]
    if not folders:
        raise InputError(f"--tasks {config.tasks} must have a subfolder for each task")
    names = {_folded(folder.name): folder.name for folder in folders}
    for name in (name for name in config.only if _folded(name) not in names):
        raise InputError(f"{config.tasks} has no task {name}{did_you_mean(name, names.values())}")
    wanted = set(map(_folded, config.only or (QUICK_TASKS if config.quick else names)))
    if not wanted & names.keys():
        raise InputError(
            f"{config.tasks} has none of the quick suite's tasks ({', '.join(QUICK_TASKS)}); "
            "name your own with --only"
        )
    if absent := sorted(wanted - names.keys()):
        logger.warning(f"{config.tasks} lacks these tasks of the quick suite: {abridged(absent)}")
    return {f.name: _read(f, config.pairs) for f in folders if _folded(f.name) in wanted}


def _folded(name: str) -> str:
    """GLUE calls its folder SST-2, and others call it sst2."""
    return re.sub(r"[-_ ]", "", name.casefold())


def _shown(path: Path) -> bool:
    """Archivers, editors and spreadsheets leave files of their own."""
    return not path.name.startswith((".", "__", "~$"))


def _read(folder: Path, most_pairs: int | None) -> Task | MinimalPairs:
    inside = (path for path in walk(folder, set(folder.resolve().parents)) if path.is_file())
    files = [path for path in inside if all(map(_shown, map(Path, path.relative_to(folder).parts)))]
    given = _settings(folder / SETTINGS_FILE) if folder / SETTINGS_FILE in files else {}
    if not given and (tables := [path for path in files if content_suffix(path) in TABLE_SUFFIXES]):
        try:
            read_pairs(folder, tables[:1], 1)
        except InputError as error:  # Other faults are reported when it is read as a task.
            if not isinstance(error, ColumnError) and not _named(files, "train"):
                raise
        else:
            return read_pairs(folder, tables, most_pairs)
    for key, words in _ROLES.items():
        given[key] = folder / given[key] if key in given else _find(folder, files, key, words)
        files = [path for path in files if path != given[key]]  # As with devices_train.csv.
    if given["train_file"] == given["eval_file"]:
        raise InputError(f"{given['eval_file']} cannot be both trained and evaluated on")
    try:
        return read_task(build(TaskConfig, given))
    except InputError as error:
        hint = f". For score, put such flags in {folder / SETTINGS_FILE}" * (" --" in str(error))
        raise InputError(f"{error}{hint}") from None


def _named(files: Sequence[Path], word: str) -> list[Path]:
    """Prefer train.tsv to other_train.tsv, and that to wnut17train.conll or validation.csv."""
    for pattern in (rf"^{word}\.", rf"(?<![a-z]){word}(?![a-z])", rf"(?<![a-z]){word}"):
        if found := [path for path in files if re.search(pattern, path.name.lower())]:
            return found
    return []


def _find(folder: Path, files: Sequence[Path], key: str, words: Sequence[str]) -> Path:
    found = next(filter(None, (_named(files, word) for word in words)), [])
    if len(found) != 1:
        several = abridged(str(path.relative_to(folder)) for path in found)
        fault = (
            f"could use any of {several}" if found else f"has no file named {' or '.join(words)}"
        )
        raise InputError(f"{folder} {fault}; set {key} in {folder / SETTINGS_FILE}")
    return found[0]


def _settings(path: Path) -> dict[str, Any]:
    """The values of `finetune`'s flags for the task."""
    try:
        values = parse_text(read_text(path), tomllib.loads, path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    if values.pop("format", SETTINGS_VERSION) != SETTINGS_VERSION:
        raise InputError(f"{path}: this codistill reads only format {SETTINGS_VERSION}")
    known, given = fields(TaskConfig), dict[str, Any]()
    for key, value in values.items():
        if key not in known:
            raise InputError(f"{path}: unknown key {key}{did_you_mean(key, known)}")
        items, several = value if isinstance(value, list) else [value], known[key].default == ()
        try:
            if not (several or len(items) == 1):
                raise InputError("takes one value")
            if (value_type(known[key]) is bool) != (type(value) is bool):
                raise InputError(f"cannot be {value!r}")
            parsed = tuple(i if type(i) is bool else from_text(known[key], str(i)) for i in items)
        except InputError as error:
            raise InputError(f"{path}: {key} {error}") from None
        given[key] = parsed if several else parsed[0]
    return given
