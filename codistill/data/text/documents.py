"""Finding the documents, paragraphs and sentences in the user's files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby, pairwise
from pathlib import Path, PurePath
from typing import NamedTuple, NoReturn, TypeVar

from codistill.data.prepare.config import LayoutName
from codistill.data.text.foreign import trainer_format
from codistill.data.text.parts import WHOLE, Part, lines_in
from codistill.data.text.records import (
    TABLE_SUFFIXES,
    Format,
    binary_format,
    find_format,
    read_texts,
)
from codistill.data.text.sentences import ends_sentence, split_sentences
from codistill.errors import InputError, abridged, logger
from codistill.storage.files import (
    Encoding,
    InputFile,
    content_suffix,
    is_binary,
    open_input,
    read_head,
    read_json,
)
from codistill.storage.urls import URL, Location

_SAMPLE_LINES = 2000
_SAMPLE_BYTES = 1 << 20
_SPLIT_LINES = 200
"""Splitting sentences is slow, so no more of the sample's lines are tried."""
_WIDEST_WRAP = 135
_LONGEST_PARAGRAPH = 1 << 16
# WikiText's titles, and WikiExtractor's document tags.
_TITLE = re.compile(r"= [^=].* =|</doc>|<doc id=.*>")
_SUBTITLE = re.compile(r"= = .* = =")
_NOT_CORPUS = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?", re.IGNORECASE)
_DATASETS_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# Where a part of a file may start: before a title, or after a blank line.
_BEFORE_TITLE, _AFTER_BLANK = rb"\n(?= ?= [^=].* = ?\r?\n|<doc id=)", rb"\n[ \t\r]*\n"

Place = TypeVar("Place", Path, URL)


class Document(NamedTuple):
    paragraphs: Iterator[str]
    """They must be read before the next document is. A record is a single one."""
    layout: LayoutName
    """What a line of them is."""
    format: Format | None = None
    """That of its file, unless that is plain text."""


def find_text_files(
    paths: Sequence[Path], exclude: Path, encoding: str | None = None
) -> list[Path]:
    """The named files, and the text and tables in the named folders apart from `exclude`."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            if Path(f"{path}.idx").exists():  # Megatron's own flags take this prefix.
                _refuse(path, "Megatron indexed")
            raise InputError(f"{path} does not exist")
        found = _folder_texts(path, exclude, Encoding(encoding)) if path.is_dir() else [path]
        for file in found:
            if not _beside_dataset(file):
                files.setdefault(file.resolve(), file)
    if paths and not files:
        raise InputError(f"{paths[0]} is not a dataset's text; give the dataset's folder")
    return list(files.values())


def _folder_texts(folder: Path, exclude: Path, encoding: Encoding) -> list[Path]:
    files: list[Path] = []
    skipped: dict[Path, str | None] = {}
    # A link back to a folder above would bring in everything that lies beside the text.
    unwanted = {exclude.resolve(), *folder.resolve().parents}
    for file in walk(folder, unwanted):
        if not file.is_file():
            skipped[file] = None if file.exists() else "a broken link"
            continue
        if (
            file.name == "dataset_dict.json"
            and len(splits := read_json(file).get("splits", ())) > 1
        ):
            logger.warning(
                f"reading every split of {file.parent} ({abridged(splits)}); "
                "to read only one, give its folder"
            )
        if file.name == "state.json":
            for shard in _saved_shards(file.parent) or ():
                if not shard.exists():
                    raise InputError(f"{shard} does not exist, although {file} lists it")
        if not _beside_dataset(file):
            files.append(file)
    return _texts_among(files, skipped, folder, encoding)


def find_stored_texts(
    url: URL, listed: Sequence[tuple[URL, PurePath, bool]], encoding: str | None
) -> list[URL]:
    """The text among the files at `url`. Each has its path there, and whether `url` names it."""
    if not listed:
        raise InputError(f"{url} does not exist")
    if named := [file for file, _, named in listed if named]:
        return named
    visible = {file: name for file, name, _ in listed if "/." not in f"/{name}"}
    datasets = {name.parent for name in visible.values() if name.name in _DATASETS_METADATA}
    files = [
        file
        for file, name in visible.items()
        if name.parent not in datasets
        or not any(map(name.match, ("state.json", "cache-*.arrow", *_DATASETS_METADATA)))
    ]
    return _texts_among(files, {}, url, Encoding(encoding))


def _texts_among(
    files: Sequence[Place], skipped: dict[Place, str | None], folder: Place, encoding: Encoding
) -> list[Place]:
    texts = []
    for file in files:
        named = content_suffix(file) in (".txt", *TABLE_SUFFIXES)
        # It would take too long to look into every file of a bucket.
        trusted = named and isinstance(file, URL) and file.name != "index.json"
        kind = trainer_format(file, head := b"" if trusted else read_head(file))
        if kind or _NOT_CORPUS.fullmatch(file.name):
            skipped[file] = kind
        elif named or binary_format(file, head) or not is_binary(head, encoding):
            texts.append(file)
        else:
            skipped[file] = None
    if not texts and (kind := next(filter(None, skipped.values()), None)):
        _refuse(folder, kind)
    if skipped:
        names = (f"{file} ({kind})" if kind else str(file) for file, kind in skipped.items())
        logger.warning(f"skipping what is not corpus text: {abridged(names)}")
    if not texts:
        raise InputError(f"{folder} holds no text files")
    return texts


def walk(folder: Path, unwanted: set[Path]) -> Iterator[Path]:
    """The files that are not hidden. Links are followed, and no folder is entered twice."""
    unwanted.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in unwanted:
            yield from walk(path, unwanted)


def _saved_shards(folder: Path) -> list[Path] | None:
    """The data files, if `datasets` saved this folder."""
    state = folder / "state.json"
    if not state.is_file() or b'"_data_files"' not in read_head(state):
        return None
    return [folder / shard["filename"] for shard in read_json(state)["_data_files"]]


def _beside_dataset(file: Path) -> bool:
    """Whether `datasets` wrote this file for itself: metadata, or the cached result of a map."""
    if file.name == "state.json" or file.match("cache-*.arrow"):
        return _saved_shards(file.parent) is not None
    return file.name in _DATASETS_METADATA


def _refuse(path: Location, kind: str) -> NoReturn:
    raise InputError(
        f"{path} holds {kind} data, which is not read; give the text that it came from"
    )


@contextmanager
def _open(path: Location, encoding: Encoding | None) -> Iterator[InputFile]:
    with open_input(path, encoding) as file:
        if kind := trainer_format(path, file.head):
            _refuse(path, kind)
        if file.head.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull` to fetch its data")
        yield file


def read_documents(
    path: Location,
    layout: LayoutName,
    text_key: str,
    encoding: Encoding | None = None,
    part: Part = WHOLE,
) -> Iterator[Document]:
    """Stream the documents of a file or of a part. Wrapped lines of plain text are joined."""
    with _open(path, encoding) as file:
        if found := find_format(file, [text_key]):
            for text in read_texts(file, found, text_key, part):
                # JSON can hold half of a surrogate pair, which no tokenizer takes.
                text = text if text.isascii() else text.encode(errors="ignore").decode()
                if text and not text.isspace():
                    yield Document(iter([text]), layout, found)
        else:
            yield from _plain_documents(file, layout, part)


def _plain_documents(file: InputFile, layout: LayoutName, part: Part) -> Iterator[Document]:
    """The file's start decides the layout of every part."""
    sample = [line.strip() for line in file.opening(_SAMPLE_BYTES).split("\n")[:_SAMPLE_LINES]]
    layout = _detect_layout(sample) if layout == "auto" else layout
    border = _BEFORE_TITLE if any(map(_TITLE.fullmatch, sample)) else _AFTER_BLANK
    with lines_in(file, part, border) as stretch:
        lines = stretch.lines() if stretch else ()
        prose = _prose(lines, layout != "wrapped" and _blanks_end_documents(sample))
        if layout == "wrapped":
            prose, layout = _unwrapped(prose), "paragraphs"
        for filled, paragraphs in groupby((each for each in prose if each != ""), bool):
            if filled:
                yield Document(filter(None, paragraphs), layout)


def sentences_of(text: str, layout: LayoutName) -> list[str]:
    """The sentences in a stretch of a `Document` that has this layout."""
    lines = [line.strip() for line in text.splitlines()]
    prose = _prose(lines, blank_ends_document=False)
    if layout == "sentences":
        return list(filter(None, prose))
    # Few lines are weak evidence, and splitting a single sentence does no harm.
    if layout == "wrapped" or (layout == "auto" and _is_wrapped(lines)):
        prose = _unwrapped(prose)
    return [sentence for line in filter(None, prose) for sentence in split_sentences(line)]


def _detect_layout(sample: Sequence[str]) -> LayoutName:
    """Judge from a file's first lines what a line break means in it."""
    if _is_wrapped(sample):
        return "wrapped"
    lines = [line for line in sample if line]
    lines = lines[:: 1 + len(lines) // _SPLIT_LINES]
    several = sum(len(split_sentences(line)) > 1 for line in lines) > 0.2 * len(lines)
    return "paragraphs" if several else "sentences"


def _is_wrapped(sample: Sequence[str]) -> bool:
    lines = [line for line in sample if line]
    if sum(len(line) > _WIDEST_WRAP for line in lines) > 0.02 * len(lines):
        return False
    broken = [line for line, after in pairwise(sample) if line and after]
    open_ended = sum(not ends_sentence(line) for line in broken) > 0.4 * len(broken)
    return open_ended and any(map(ends_sentence, lines))


def _blanks_end_documents(sample: Sequence[str]) -> bool:
    """A blank after nearly every line only spaces paragraphs out."""
    lines = [line for line in sample if line]
    grouped = sum(bool(line and after) for line, after in pairwise(sample)) >= 0.4 * len(lines)
    return grouped and not any(map(_TITLE.fullmatch, lines))


def _prose(lines: Iterable[str], blank_ends_document: bool) -> Iterator[str | None]:
    """The lines apart from titles, with "" after a paragraph and None after a document."""
    for line in chain(map(str.strip, lines), [""]):
        if not line:
            yield None if blank_ends_document else ""
        elif line[0] not in "=<":
            yield line
        elif _TITLE.fullmatch(line):
            yield None
        else:
            yield "" if _SUBTITLE.fullmatch(line) else line
    yield None


def _unwrapped(prose: Iterable[str | None]) -> Iterator[str | None]:
    paragraph = ""
    for line in prose:
        if line:
            paragraph += f" {line}"
        long = len(paragraph) // _LONGEST_PARAGRAPH  # Some files have no blank lines at all.
        if not line or long > 1 or (long and ends_sentence(line)):
            yield paragraph[1:]
            paragraph = ""
        if line is None:
            yield None
