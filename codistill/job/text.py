"""The token shards that `--text` makes before a run, and the vocabulary if there is none."""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from threading import Thread

import numpy as np

from codistill.checkpoint.search import committed
from codistill.compat.loading import LegacyHints
from codistill.config import TrainConfig
from codistill.data.prepare.chunks import Chunk
from codistill.data.prepare.config import PrepareConfig
from codistill.data.prepare.plan import documents_in
from codistill.data.prepare.run import prepare
from codistill.data.prepare.split import batched, measure, passages
from codistill.data.shards.tokens import SUFFIX, Header
from codistill.data.text.documents import find_text_files
from codistill.data.text.parts import WHOLE
from codistill.data.tokenizer.finding import find_vocabulary, open_vocabulary
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.data.tokenizer.words import WordCache
from codistill.distributed.watchdog import Watchdog
from codistill.errors import InputError
from codistill.models.config import read_config
from codistill.options.fields import replace
from codistill.options.presets import find_preset, listed_paths
from codistill.storage.files import read_json
from codistill.storage.local import await_file, write_text
from codistill.storage.outputs import holds

_SHARDS = "shards"
_DIGEST = ".prepared"
"""In a finished folder of shards. It holds a digest of their text, and of how that was read."""
_USUAL_LENGTH = 512
_TOKENS_PER_WIDTH = 64
"""With a larger vocabulary, a narrow model would spend most of its time on the output layer."""
_POLL_SECONDS = 0.05


def with_prepared_text(config: TrainConfig, elsewhere: Path | None = None) -> TrainConfig:
    """The config with shards of its `--text` as its input. They are made if they are not there.

    New shards go in the run's folder, unless `elsewhere` is given.
    """
    data = config.data
    if not data.text or config.has_task:
        return config
    vocabulary, root = given_vocabulary(config), elsewhere or config.checkpoint.output_dir
    if vocabulary is None:
        folders = [_shards(config, data.text, None, root)]
        vocabulary = find_vocabulary(folders[0])
    elif not data.weights:
        folders = [_shards(config, data.text, vocabulary, root)]
    if data.weights:
        folders = [_shards(config, (path,), vocabulary, root) for path in data.text]
    return replace(config, input_file=",".join(map(str, folders)))


def _shards(
    config: TrainConfig, paths: tuple[Path, ...], vocabulary: Vocabulary | None, root: Path
) -> Path:
    """The folder that holds this text in this vocabulary, or in a new one."""
    data, run = config.data, config.checkpoint.output_dir
    files = find_text_files(paths, exclude=run, encoding=data.encoding)
    text = _digest([*map(_contents, files), data.text_key, data.encoding, data.encoding_errors])
    made = {marker.parent: marker.read_text() for marker in run.glob(f"{_SHARDS}/*/*/{_DIGEST}")}
    if vocabulary:
        made = {each: made[each] for each in sorted(made) if _is_in(each, vocabulary)}
        for folder in (each for each in made if made[each] == text):
            return folder
    name = re.sub(r"[^\w.-]+", "_", paths[0].resolve().name) or "text"
    most = len(vocabulary) if vocabulary else most_tokens(config)
    tokens = vocabulary.fingerprint if vocabulary else (data.vocab_size, most)
    place = Path(_SHARDS, _digest([text, tokens])[:12], name)
    if run / place in made:
        return run / place

    folder = root / place
    how = PrepareConfig(
        text=paths,
        output_dir=folder,
        vocab_size=None if vocabulary else data.vocab_size,
        shard_format="tokens",
        max_seq_length=_USUAL_LENGTH,
        text_key=data.text_key,
        encoding=data.encoding,
        encoding_errors=data.encoding_errors,
        origins={name: config.origin(name) for name in ("text_key", "encoding", "encoding_errors")},
    )
    # Shards with no digest may hold other text out, so a run that began on them must keep them.
    for older in (each for each in made if not made[each]):
        if vocabulary and _token_counts(older) == _text_counts(how, files, vocabulary):
            if root == run:
                write_text(older / _DIGEST, text)
            return older
    if not holds(folder, f"corpus_training_0{SUFFIX}"):  # A job may have died just after this.
        print(f"{folder}: {prepare(how, vocabulary, files, most, text)}", flush=True)
    write_text(folder / _DIGEST, text)
    return folder


def _contents(file: Path) -> tuple[list[str], str]:
    """A copy of the text is the same text, wherever it lies. Its suffix says how it is read."""
    with file.open("rb") as stream:
        return file.suffixes[-2:], hashlib.file_digest(stream, "sha256").hexdigest()


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _is_in(folder: Path, vocabulary: Vocabulary) -> bool:
    own = find_vocabulary(folder)
    return own is not None and own.fingerprint == vocabulary.fingerprint


def _token_counts(folder: Path) -> Counter[int]:
    counts: Counter[int] = Counter()
    for path in folder.glob(f"*{SUFFIX}"):
        header = Header.read(path)
        tokens = np.memmap(path, header.dtype, "r")[-header.tokens :]
        for start in range(0, header.tokens, 1 << 24):
            counts += Counter(dict(enumerate(np.bincount(tokens[start : start + (1 << 24)]))))
        del counts[header.cls_id], counts[header.sep_id]
    return counts


def _text_counts(how: PrepareConfig, files: list[Path], vocabulary: Vocabulary) -> Counter[int]:
    text, words = Chunk([(file, WHOLE) for file in files], 0), WordCache(vocabulary)
    counts: Counter[int] = Counter()
    for batch in batched(passages(documents_in(text, how), measure(documents_in(text, how)))):
        for tokens in words.encode([passage.text for passage in batch]):
            counts.update(tokens)
    return counts


def most_tokens(config: TrainConfig) -> int:
    """The largest new vocabulary that suits every team's model."""
    if config.init.config_file is None:
        raise InputError("give the model's --config_file, or an --init_checkpoint that has one")
    sizes = []
    for name in listed_paths(config.init.config_file):
        model = read_config(path := find_preset(name, ".json", "--config_file"))
        stated = "vocab_size" in read_json(path)
        sizes.append(model.vocab_size if stated else _TOKENS_PER_WIDTH * model.hidden_size)
    return min(sizes)


def prepare_on(ranks: Sequence[int], config: TrainConfig, watchdog: Watchdog) -> TrainConfig:
    """Each of `ranks` has a copy of the output folder to itself, and makes the same shards there.

    Every rank calls this. It may outlast `--timeout`, for as long as those ranks are alive.
    """
    me, store = watchdog.context.rank, watchdog.new_store()

    def wait() -> None:
        heard: dict[int, int] = {}
        while busy := [rank for rank in ranks if not store.check([f"text/prepared/{rank}"])]:
            beats = {rank: store.add(f"text/heartbeat/{rank}", int(rank == me)) for rank in busy}
            if all(beats[rank] != heard.get(rank) for rank in busy):
                watchdog.waiting_for(f"rank {busy[0]} to prepare the text")
                heard = beats
            time.sleep(_POLL_SECONDS if me in busy else 10 * _POLL_SECONDS)

    (waiter := Thread(target=wait, daemon=True)).start()
    if me in ranks:
        watchdog.new_store().set(f"text/prepared/{me}", with_prepared_text(config).data.input_file)
    waiter.join()
    first, *others = (store.get(f"text/prepared/{rank}").decode() for rank in ranks)
    for rank, folders in zip(ranks[1:], others, strict=True):
        if folders != first:  # Their names hold a digest of the text.
            raise InputError(f"--text has other contents on rank {rank}'s node than on rank 0's")
    config = replace(config, input_file=first)
    for folder in config.data.sources:
        await_file(Path(folder, _DIGEST))
    return config


def given_vocabulary(config: TrainConfig) -> Vocabulary | None:
    """None means that the model is new, and that one is to be trained."""
    if given := config.data.tokenizer or config.data.vocab_file:
        return open_vocabulary(given)
    saving, init = config.checkpoint, config.init
    for snapshot in committed(saving.output_dir):
        if vocabulary := find_vocabulary(snapshot.folder):  # The first model may be gone by now.
            return vocabulary
    model = saving.resume_from or init.init_checkpoint or config.teacher.model
    if model is None:
        return None
    hints = LegacyHints(init.config_file if init.init_checkpoint else config.teacher.config_file)
    if vocabulary := hints.open(str(model), any_team=True).vocabulary:
        return vocabulary
    raise InputError(f"--text needs a tokenizer, and {model} has none; give its --tokenizer")
