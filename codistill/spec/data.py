"""A run's data: its sources, their sizes and weights, and their held-out rows."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from codistill.config import TrainConfig
from codistill.data.config import DataConfig
from codistill.data.loader import Samples, SampleSource
from codistill.data.masking import Masker
from codistill.data.mixture import Mixture
from codistill.data.rows import Rows
from codistill.data.shards.content import Content, share_of_bytes
from codistill.data.shards.hdf5 import BLOCK_ROWS, Limits
from codistill.data.shards.index import Record, ShardIndex
from codistill.data.shards.reader import Reader, Shard, Splits, Summary, check_one_kind
from codistill.data.shards.streaming import RemoteShard, cache_limit, uncached
from codistill.data.shards.tokens import Header
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.data.windows import TokenSamples
from codistill.distributed.startup import Share, once
from codistill.errors import InputError
from codistill.eval.held_out import HeldOut, evaluation_shards, held_out_rows
from codistill.finetuning.measuring import Tests
from codistill.finetuning.samples import TaskSamples
from codistill.options.fields import values
from codistill.teacher.cache import CachedSamples
from codistill.teacher.spec import TeacherSpec

_NEED_HELD_OUT = ("eval_steps", "eval_iter_samples", "target_mlm_accuracy")
_FEWEST_LATER_PIECES = 20


@dataclass(frozen=True)
class Source:
    name: str
    samples: SampleSource
    size: int
    """The samples in an epoch."""
    tokens_per_sample: float
    max_length: int
    setting: dict[str, Any]
    """What a resumed run must keep. The data is known by its contents, not by its path."""
    about: str
    masked: float
    """The share of the tokens that is masked, before any `--extra_masking`."""


@dataclass(frozen=True)
class TrainingData:
    sources: list[Source]
    shares: list[float]
    held_out: list[HeldOut]
    tests: Tests | None = None
    """With a task, what the finished models are measured on."""

    @classmethod
    def of_task(
        cls, samples: TaskSamples, about: str, tests: Tests | None = None
    ) -> "TrainingData":
        setting = {"rows": samples.size, "content": samples.checksum}
        sizes = samples.size, len(samples.ids) / samples.size, int(samples.lengths.max())
        return cls([Source("text", samples, *sizes, setting, about, 0.0)], [1.0], [], tests)

    @property
    def labels(self) -> np.ndarray | None:
        """Those of a task's rows, if it has any labels or tags."""
        samples = self.sources[0].samples
        return samples.labels if isinstance(samples, TaskSamples) and samples.labelled else None

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @property
    def tokens_per_sample(self) -> float:
        return sum(s.tokens_per_sample * w for s, w in zip(self.sources, self.shares, strict=True))

    @property
    def max_length(self) -> int:
        return max(source.max_length for source in self.sources)

    @property
    def pairs(self) -> bool:
        return not isinstance(self.sources[0].samples, TokenSamples | TaskSamples)

    @property
    def setting(self) -> dict[str, Any]:
        first, *others = (source.setting for source in self.sources)
        if not others:
            return first
        each = {key: [source.setting[key] for source in self.sources] for key in first}
        return each | {"input_weights": [round(share, 12) for share in self.shares]}

    def scaled(self, scales: Sequence[float]) -> "TrainingData":
        sources = []
        for source, scale in zip(self.sources, scales, strict=True):
            size = round(source.size * scale)
            about = f"about {size * source.max_length:,} tokens in samples of {source.max_length}"
            sources.append(dataclasses.replace(source, size=size, about=about))
        return dataclasses.replace(self, sources=sources)

    def samples(self) -> SampleSource:
        every = [source.samples for source in self.sources]
        return Mixture(every, self.shares) if len(every) > 1 else every[0]


def open_data(
    config: TrainConfig,
    splits: Sequence[Splits],
    limits: Limits,
    teacher: TeacherSpec | None,
    share: Share,
    notes: list[str],
) -> tuple[TrainConfig, TrainingData]:
    """The config comes back with the masking that the shards imply. Nothing is held out yet."""
    data, sources = config.data, []
    tokens = any(shard.holds_tokens for each in splits for shard in each.training)
    if teacher and teacher.cache and (tokens or len(splits) > 1):
        raise InputError(
            f"{teacher.cache.folder} serves one source of sentence pairs with stored masks; for "
            "token shards or several sources, run the --teacher in place of its cache"
        )
    if tokens:
        splits = _cached_if_they_fit(splits, notes)
    for name, (shards, _) in zip(data.sources, splits, strict=True):
        if shards and tokens:
            sources.append(_token_source(name, shards, data, limits, share))
        else:
            config, source = _pair_source(name, shards, config, limits, teacher, share, notes)
            sources.append(source)
    if not tokens:
        notes += config.no_effect("shards of pairs decide that", "max_seq_length", "masked_lm_prob")
    elif not data.dynamic_masking and config.origin("dynamic_masking").by_user:
        notes.append("--no_dynamic_masking: no effect, since token shards hold no masks")
    if len(sources) == 1:
        notes += config.no_effect("there is one source", "input_weights")
    weights = data.weights or [source.size * source.tokens_per_sample for source in sources]
    shares = [weight / sum(weights) for weight in weights]
    return config, TrainingData(sources, shares, [])


def _cached_if_they_fit(splits: Sequence[Splits], notes: list[str]) -> Sequence[Splits]:
    """Samples lie all over token shards, so a chunk that is soon dropped would serve only one."""
    files = [shard.path for each in splits for shard in each.training + each.test]
    size = sum(file.size for file in files if isinstance(file, RemoteShard))
    if not size or size <= cache_limit():
        return splits
    notes.append(
        f"the token shards' {size / 1e9:.3g} GB do not fit in --shard_cache_gb "
        f"{cache_limit() / 1e9:g}, so every sample costs a request to the store"
    )
    return [
        Splits([Shard(uncached(shard.path)) for shard in each.training], each.test)
        for each in splits
    ]


def _token_source(
    name: str, shards: list[Shard], config: DataConfig, limits: Limits, share: Share
) -> Source:
    paths = [shard.path for shard in shards]
    headers = share(Header.read, paths)
    how = config.max_seq_length, config.masked_lm_prob, config.whole_word_masking
    samples = TokenSamples(paths, headers, limits, *how)
    setting = {
        "rows": samples.samples_per_epoch,
        "shards": len(shards),
        "checksum": zlib.crc32(repr([(each.tokens, each.crc32) for each in headers]).encode()),
        "content": _digest(_contents(name, shards, share)),
        "max_seq_length": samples.length,
        "masked_lm_prob": samples.masked_lm_prob,
        "whole_word_masking": samples.whole_words,
    }
    about = (
        f"{len(shards):,} in {name}: {samples.stream.size:,} tokens in samples of "
        f"{samples.length}, fresh masks"
    ) + " on whole words" * samples.whole_words
    sizes = samples.samples_per_epoch, samples.width + 2, samples.width + 2
    return Source(name, samples, *sizes, setting, about, samples.masked_lm_prob)


def _pair_source(
    name: str,
    shards: list[Shard],
    config: TrainConfig,
    limits: Limits,
    teacher: TeacherSpec | None,
    share: Share,
    notes: list[str],
) -> tuple[TrainConfig, Source]:
    # Only the start of each is checked, which is not worth whole chunks of the cache.
    starts = [shard if shard.member else Shard(uncached(shard.path)) for shard in shards]
    with closing(Reader(starts, limits)) as reader:
        summaries = _summaries(name, reader, share)
        filled = next((index for index, summary in enumerate(summaries) if summary.rows), None)
        if filled is None:
            raise InputError(
                f"no training rows in {name}; training shards have 'training' in their names"
            )
        first = reader.block(filled, 0)
    notes += _copies(shards, summaries)
    config = _with_masking(config, limits, first)
    samples = Samples(shards, summaries, limits, _masker(config.data, limits, first))
    if teacher:
        teacher.check_rows(first, name)
    samples.reader.watch(contents := _contents(name, shards, share))
    if teacher and (stored := teacher.cache):
        once(share, lambda: stored.check_covers(summaries, name))
        stored.read(filled, 0, first)
        samples = CachedSamples(shards, limits, stored)
    rows = sum(summary.rows for summary in summaries)
    longest = max(summary.length for summary in summaries)
    checksum = zlib.crc32(repr([tuple(each) for each in summaries]).encode())
    about = (
        f"{len(shards):,} in {name}: {rows:,} rows of up to "
        f"{longest} tokens, "
        f"{'fresh' if samples.masker else 'stored'} masks"
    )
    setting = {
        "rows": rows,
        "shards": len(shards),
        "checksum": checksum,
        "content": _digest(contents),
    }
    mean = float(first.lengths.sum() / min(summaries[filled].rows, BLOCK_ROWS))
    masked = float((first.labels >= 0).sum() / first.lengths.sum())
    return config, Source(name, samples, rows, mean, longest, setting, about, masked)


def _summaries(source: str, reader: Reader, share: Share) -> list[Summary]:
    limits = reader.limits
    basis = limits[:3], limits.vocabulary and limits.vocabulary.fingerprint
    return _indexed(
        lambda: ShardIndex(source, reader.shards, Summary, basis), reader.summary, share
    )


def _contents(source: str, shards: list[Shard], share: Share) -> list[Content]:
    most = share_of_bytes(len(shards))
    return _indexed(
        lambda: ShardIndex(source, shards, Content, most), lambda n: shards[n].content(most), share
    )


def _digest(contents: list[Content]) -> int:
    return zlib.crc32(repr([(each.size, each.crc32) for each in contents]).encode())


def _indexed(
    open_index: Callable[[], ShardIndex[Record]], read: Callable[[int], Record], share: Share
) -> list[Record]:
    """Only shards that are new or changed are read."""
    index = cache(open_index)  # Only the first rank calls this.
    known = once(share, lambda: index().recall())
    unknown = [number for number, record in enumerate(known) if record is None]
    fresh = iter(share(read, unknown))
    records = [record or next(fresh) for record in known]
    if unknown:
        once(share, lambda: index().remember(records))
    return records


def _copies(shards: list[Shard], summaries: list[Summary]) -> list[str]:
    """A backup beside the shards is trained on like any other."""
    first: dict[Summary, Shard] = {}
    for shard, summary in zip(shards, summaries, strict=True):
        if summary.rows and (original := first.setdefault(summary, shard)) != shard:
            return [f"{shard} looks like a copy of {original}; both are used"]
    return []


def _with_masking(config: TrainConfig, limits: Limits, rows: Rows) -> TrainConfig:
    """By default, fresh masks replace the stored ones wherever they can, and are of their kind."""
    if not limits.vocabulary:
        try:
            Masker.from_rows(rows, limits.vocab_size)
        except InputError:
            config = config.implying("shards with no known [MASK]", dynamic_masking=False)
    if not config.data.dynamic_masking:
        if not config.origin("extra_masking").by_user:
            config = config.choosing("the stored masks", extra_masking=0.0)
    elif limits.vocabulary and _masks_whole_words(rows, limits.vocabulary):
        config = config.implying("the stored masks", whole_word_masking=True)
    return config


def _masks_whole_words(rows: Rows, vocabulary: Vocabulary) -> bool:
    continuing, open_ended = (
        p.take(rows.original_ids, mode="clip") for p in vocabulary.word_parts()
    )
    masked = rows.labels >= 0
    later_pieces = masked & continuing & np.roll(open_ended, 1, axis=1)
    follow_a_mask = np.roll(masked, 1, axis=1)[later_pieces]
    return len(follow_a_mask) >= _FEWEST_LATER_PIECES and follow_a_mask.mean() > 0.9


def _masker(config: DataConfig, limits: Limits, rows: Rows) -> Masker | None:
    if not config.dynamic_masking:
        if config.extra_masking:
            raise InputError("--extra_masking needs --dynamic_masking, or token shards")
        if config.whole_word_masking:
            raise InputError("--whole_word_masking needs --dynamic_masking; or give it to prepare")
        return None
    if limits.vocabulary:
        return Masker.from_vocabulary(limits.vocabulary, config.whole_word_masking)
    if config.whole_word_masking:
        raise InputError("--whole_word_masking needs --vocab_file, to tell where words begin")
    return Masker.from_rows(rows, limits.vocab_size)


def with_held_out(
    training: TrainingData,
    config: TrainConfig,
    splits: Sequence[Splits],
    limits: Limits,
    micro_batch: int,
    notes: list[str],
) -> TrainingData:
    data, asked = config.data, config.eval
    sources, shares, shards = data.sources, training.shares, [each.test for each in splits]
    if asked.eval_dir:
        sources, shares = [asked.eval_dir], [1.0]
        shards = [evaluation_shards(asked.eval_dir, limits.vocabulary, data.input_file)]
        check_one_kind(shards[0] + splits[0].training)
    names = [Path(source).name for source in sources]
    names = names if len(set(names)) == len(names) else sources
    how = asked.num_eval_examples, asked.eval_batch_size or micro_batch, data.max_seq_length
    batches = [list(held_out_rows(each, limits, *how)) for each in shards]
    for flag in () if any(batches) or data.text else _NEED_HELD_OUT:
        if values(config)[flag] > 0 and config.origin(flag).by_user:
            raise InputError(
                f"--{flag} needs held-out rows, but {', '.join(sources)} has none in shards with "
                f"'test' in their names; give --eval_dir, or --{flag} 0"
            )
    if not any(batches):
        unused = "eval_on_start", "num_eval_examples", "eval_batch_size"
        notes += config.no_effect("nothing is held out", *_NEED_HELD_OUT, *unused)
    held_out = [HeldOut(*each) for each in zip(names, shares, batches, strict=True) if each[2]]
    return dataclasses.replace(training, held_out=held_out)
