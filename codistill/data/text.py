"""Finding the documents and sentences in text files."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from codistill.data.config import LayoutName
from codistill.data.sentences import ends_sentence, split_sentences
from codistill.utils.errors import InputError, abridged, logger
from codistill.utils.files import is_text, parse_text, read_lines

_JSON = json.JSONDecoder(strict=False)
_SAMPLE_LINES = 2000
_SAMPLE_CHARACTERS = 1 << 20
_WIDEST_WRAP = 135
_LONGEST_PARAGRAPH = 1 << 16
# WikiText's titles, and WikiExtractor's document tags.
_TITLE = re.compile(r"= [^=].* =|</doc>|<doc id=.*>")
_SUBTITLE = re.compile(r"= = .* = =")
_NOT_CORPUS = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?", re.IGNORECASE)


class Layout(NamedTuple):
    name: LayoutName
    blank_ends_document: bool


def find_text_files(paths: Sequence[Path], exclude: Path) -> list[Path]:
    """The named files, and the text files in the named folders apart from `exclude`."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        for file in _folder_texts(path, exclude.resolve()) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _folder_texts(folder: Path, exclude: Path) -> list[Path]:
    texts: list[Path] = []
    skipped: list[Path] = []
    for file in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if hidden or not file.is_file() or file.resolve().parent == exclude != folder.resolve():
            continue
        (texts if is_text(file) and not _NOT_CORPUS.fullmatch(file.name) else skipped).append(file)
    if skipped:
        logger.warning(f"skipping what is not corpus text: {abridged(map(str, skipped))}")
    if not texts:
        raise InputError(f"{folder} holds no text files")
    return texts


def read_sentences(
    path: Path, layout: LayoutName, text_key: str, encoding: str | None = None
) -> Iterator[str | None]:
    """Stream a file's sentences, with None wherever a document ends."""
    lines = read_lines(path, encoding)
    sample = _sample(lines)
    if _is_json_lines(path, sample):
        for text in _records(chain(sample, lines), path, text_key):
            record = [line.strip() for line in text.splitlines()]
            name = detect_layout(record).name if layout == "auto" else layout
            # Few lines are weak evidence, and splitting a single sentence does no harm.
            name = "paragraphs" if layout == "auto" and name == "sentences" else name
            yield from _sentences(record, Layout(name, blank_ends_document=False))
    else:
        yield from _sentences(chain(sample, lines), detect_layout(sample, layout))


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line.strip())
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return sample


def detect_layout(sample: Sequence[str], name: LayoutName = "auto") -> Layout:
    """Judge from a file's first lines what a line break and a blank line mean in it."""
    lines = [line for line in sample if line]
    broken = [line for line, after in pairwise(sample) if line and after]
    if name == "auto":
        open_ended = sum(not ends_sentence(line) for line in broken) > 0.4 * len(broken)
        narrow = sum(len(line) > _WIDEST_WRAP for line in lines) <= 0.02 * len(lines)
        several = sum(len(split_sentences(line)) > 1 for line in lines) > 0.2 * len(lines)
        if open_ended and narrow and any(map(ends_sentence, lines)):
            name = "wrapped"
        else:
            name = "paragraphs" if several else "sentences"
    # A blank after nearly every line only spaces paragraphs out.
    grouped = len(broken) >= 0.4 * len(lines)
    titled = any(map(_TITLE.fullmatch, lines))
    return Layout(name, name != "wrapped" and grouped and not titled)


def _sentences(lines: Iterable[str], layout: Layout) -> Iterator[str | None]:
    paragraph = ""  # The wrapped lines so far.
    for line in chain(map(str.strip, lines), [""]):
        title = _TITLE.fullmatch(line)
        prose = line and not title and not _SUBTITLE.fullmatch(line)
        if prose and layout.name == "sentences":
            yield line
        elif prose and layout.name == "paragraphs":
            yield from split_sentences(line)
        elif prose:
            paragraph += f" {line}"
            if len(paragraph) > _LONGEST_PARAGRAPH:  # Some files have no blank lines at all.
                *finished, last = split_sentences(paragraph)
                yield from finished or [last]
                paragraph = last if finished else ""
        else:
            yield from split_sentences(paragraph)
            paragraph = ""
            if title or (not line and layout.blank_ends_document):
                yield None
    yield None


def _is_json_lines(path: Path, sample: Sequence[str]) -> bool:
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        return True
    try:
        return isinstance(json.loads(next(filter(None, sample), "")), dict)
    except (ValueError, RecursionError):
        return False


def _records(lines: Iterable[str], path: Path, text_key: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = parse_text(line, _JSON.decode, path, number)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number}: not JSON ({error.msg}); expected one object a line"
            ) from error
        text = record.get(text_key) if isinstance(record, dict) else record
        if text is None and isinstance(record, dict) and text_key in record:
            continue  # A null is a document with no text.
        if not isinstance(text, str):
            keys = f" (it has {abridged(record)})" if isinstance(record, dict) else ""
            raise InputError(
                f"{path}, line {number}: no string under {text_key!r}{keys}; "
                "name the field with --text_key"
            )
        yield text
