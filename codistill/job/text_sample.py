"""A stand-in for a large `--text`, so that a dry run need not tokenise it all."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from codistill.checkpoint.snapshot import RUN_RECORD
from codistill.config import TrainConfig
from codistill.data.prepare.chunks import Chunk, make_chunks, text_files
from codistill.data.prepare.config import PrepareConfig
from codistill.data.prepare.plan import default_vocab_size, documents_in
from codistill.data.prepare.split import passages
from codistill.job.text import given_vocabulary, most_tokens
from codistill.options.fields import build, replace, values

SAMPLE_BYTES, _PLACES, _MOST_COUNTED = 8 << 20, 16, 1 << 29


def with_sampled_text(config: TrainConfig, folder: Path) -> tuple[TrainConfig, list[float]]:
    """The config with a sample of each source, and how many times larger each source is.

    A run that has begun is held to its own text, so that is not sampled.
    """
    data, saving = config.data, config.checkpoint
    begun = saving.resume_from or (saving.output_dir / RUN_RECORD).exists()
    if not data.text or config.has_task or begun:
        return config, []
    reading = {name: values(data)[name] for name in ("text_key", "encoding", "encoding_errors")}
    sources = []
    for paths in [(path,) for path in data.text] if data.weights else [data.text]:
        how = build(PrepareConfig, reading | {"text": paths, "output_dir": saving.output_dir})
        with text_files(how, None) as files:
            sources.append(make_chunks(files, data.encoding))
    if sum(chunk.size for chunks in sources for chunk in chunks) < 2 * SAMPLE_BYTES:
        return config, []

    samples = tuple(folder / f"sample{n}.jsonl" for n in range(len(sources)))
    sizes = [_whole_size(chunks, how) for chunks in sources]
    taken = [_write_sample(*each, how) for each in zip(samples, sources, strict=True)]
    if not all(taken):
        return config, []
    if not (data.vocab_size or given_vocabulary(config)):
        config = replace(
            config, vocab_size=min(default_vocab_size(sum(sizes)), most_tokens(config))
        )
    scales = [size / part for size, part in zip(sizes, taken, strict=True)]
    return replace(config, text=samples, text_key="text", encoding=None), scales


def _texts(chunk: Chunk, how: PrepareConfig, most: int) -> Iterator[bytes]:
    for passage in passages(documents_in(chunk, how), SAMPLE_BYTES):
        yield (text := passage.text.encode())
        if (most := most - len(text)) < 0:
            return


def _whole_size(chunks: Sequence[Chunk], how: PrepareConfig) -> int:
    """A chunk's `size` is a guess from its files' names, which reading one whole corrects."""
    middle, guess = chunks[len(chunks) // 2], sum(chunk.size for chunk in chunks)
    if middle.size > _MOST_COUNTED:
        return guess
    return guess * sum(map(len, _texts(middle, how, 8 * _MOST_COUNTED))) // middle.size or guess


def _write_sample(path: Path, chunks: Sequence[Chunk], how: PrepareConfig) -> int:
    """From the starts of chunks all over the text. Returns its bytes of text."""
    spread = chunks[:: len(chunks) // _PLACES + 1]
    texts = [text for chunk in spread for text in _texts(chunk, how, SAMPLE_BYTES // len(spread))]
    path.write_text("".join(json.dumps({"text": text.decode()}) + "\n" for text in texts))
    return sum(map(len, texts))
