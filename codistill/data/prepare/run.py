"""Raw text to a vocabulary and shards, as numbered tasks.

Every file that is written is a function of the text and the flags alone, and is whole or absent.
So tasks run anywhere, in any order and any number of times, and none waits for another. The first
job stores the plan, and whichever finds every task done writes the held-out shard.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import NamedTuple

from codistill.data.prepare import dedup, examples, tokenize
from codistill.data.prepare.chunks import TextFile, make_chunks, text_files
from codistill.data.prepare.config import PAIR_OPTIONS, PrepareConfig
from codistill.data.prepare.folder import Folder
from codistill.data.prepare.job import Job
from codistill.data.prepare.plan import CHUNK_BITS, MAX_DEFAULT_VOCAB_SIZE, Plan, make_plan
from codistill.data.prepare.workers import Progress, Step, Workers, start_workers
from codistill.data.shards.tokens import SUFFIX
from codistill.data.tokenizer.finding import open_vocabulary
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.distributed.host import exit_on_signal
from codistill.errors import InputError, logger
from codistill.options.fields import replace, values

# These do not change the shards, or they only name something whose contents are compared.
_FREE_OPTIONS = {"num_workers", "num_tasks", "task_id", "ray_address"}
_FREE_OPTIONS |= {"text", "output_dir", "recipe", "tokenizer", "vocab_file"}


class Prepared(NamedTuple):
    vocab_size: int
    unit: str
    training: int
    held_out: int
    """These two count rows of sentence pairs, or tokens."""
    unknown: Sequence[float]
    """The shares of the tokens and of the characters."""
    duplicates: int | None
    """The documents that `--dedup` removed."""
    leaked: float
    """The share of the held-out text that was removed, since the training text has it too."""

    def __str__(self) -> str:
        tokens, characters = self.unknown
        notes = [
            f"{self.training:,} training {self.unit}, {self.held_out:,} held-out {self.unit}, "
            f"a vocabulary of {self.vocab_size:,}; in a sample, {tokens:.2%} of the "
            f"tokens are unknown, and they cover {characters:.2%} of the text"
        ]
        if self.duplicates is not None:
            notes.append(f"removed {self.duplicates:,} duplicate documents")
        if self.leaked:
            notes.append(
                f"removed {self.leaked:.2%} of the held-out text, "
                "which has copies or near copies in the training text"
            )
        return "; ".join(notes)


class Unfinished(NamedTuple):
    """What a share returns while other shares have work left."""

    left: int
    total: int

    def __str__(self) -> str:
        return f"this share is done; the others have {self.left} of the {self.total} tasks left"


def prepare(
    config: PrepareConfig,
    given: Vocabulary | None = None,
    files: Sequence[Path] | None = None,
    max_vocab_size: int = MAX_DEFAULT_VOCAB_SIZE,
    digest: str | None = None,
) -> Prepared | Unfinished:
    """Do the tasks that are not yet done, or those of them that are `config.task_id`'s share.

    A caller that has opened the tokenizer, listed the text's `files` or taken a `digest` of their
    contents may pass them. `max_vocab_size` limits the size of a vocabulary that has none given.
    """
    source = config.tokenizer or config.vocab_file
    given = given or (open_vocabulary(source, config.do_lower_case) if source else None)
    pairs = _makes_pairs(config, given)
    _note_unused(config, given, pairs)
    if config.num_workers:  # The tokenizers library reads this when it first works in parallel.
        os.environ["RAYON_NUM_THREADS"] = str(config.num_workers)
    # Said outright, this keeps the library from warning when the loader's workers are forked.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    if config.ray_address:  # Its workers start in other folders.
        *text, output = (
            each.absolute() if isinstance(each, Path) else each
            for each in (*config.text, config.output_dir)
        )
        config = replace(config, text=tuple(text), output_dir=output)
    with exit_on_signal(), text_files(config, files) as found:
        chunks = make_chunks(found, config.encoding)
        flags = {name: value for name, value in values(config).items() if name not in _FREE_OPTIONS}
        tokens = (given.fingerprint, given.lowercase) if given else max_vocab_size
        inputs = repr((digest or list(map(_identity, found)), flags, pairs, tokens))
        folder = Folder(config.output_dir, hashlib.sha256(inputs.encode()).hexdigest())
        with _tidied(folder, alone=config.task_id is None, small=len(chunks) == 1):
            plan = folder.open(given)
            if not plan and not folder.summary():
                with folder.scratch() as scratch:
                    made = make_plan(
                        config, chunks, given, pairs, max_vocab_size, scratch / ".text"
                    )
                plan = folder.begin(made.as_json())
            if plan and not folder.summary():
                job = Job(config, chunks, Plan.from_json(plan), given, pairs, folder)
                if left := _do_share(job):
                    return Unfinished(left, len(job.tasks))
                _finish(job)
    return Prepared(**folder.summary())


def _identity(file: TextFile) -> tuple[str, int, str]:
    return file.place.name, file.stored_bytes, file.version


@contextmanager
def _tidied(folder: Folder, alone: bool, small: bool) -> Iterator[None]:
    """Remove the tasks' files at the end, and after a failure that leaves nothing to resume."""
    try:
        yield
    except (OSError, InputError):
        if not folder.summary():  # Otherwise another job has finished, and removed those files.
            raise
    finally:
        if folder.summary() or (
            alone and not folder.has_shards() and (small or not folder.is_begun())
        ):
            folder.tidy()


def _do_share(job: Job) -> int:
    """Return how many tasks are then left to other shares."""
    config, sizes = job.config, [chunk.size for chunk in job.chunks]
    first, stride = config.task_id or 0, (config.task_id is not None and config.num_tasks) or 1
    tasks = [sum(sizes[chunk] for chunk in task) for task in job.tasks]
    mine = [task for task in job.folder.missing("shards", len(tasks)) if task % stride == first]
    with start_workers(job, config, sum(tasks[task] for task in mine)) as workers:
        for step, parts in dedup.steps(job) if mine else ():
            # Every task needs all of this step. So rather than wait for the shares that are slow,
            # or that have not started, a share goes on to do their parts too.
            missing = job.folder.missing(step.name, len(parts))
            workers.run(step, {n: parts[n] for n in missing if n % stride == first})
            missing = job.folder.missing(step.name, len(parts))
            Random(first).shuffle(missing)
            workers.run(step, {n: parts[n] for n in missing})
        workers.run(Step("shards", "tokenising", _write_shards), {n: tasks[n] for n in mine})
    return len(job.folder.missing("shards", len(tasks)))


def _write_shards(job: Job, task: int, workers: Workers, progress: Progress) -> None:
    write = examples.write_training if job.pairs else tokenize.write_training
    removed = {chunk: dedup.duplicates(job, chunk) for chunk in job.tasks[task]}
    with job.folder.scratch() as scratch:
        count, copied = write(job, task, job.training_text(removed), scratch, workers, progress)
        job.folder.publish(scratch)
    duplicates = sum(map(len, removed.values()))
    record = {"count": count, "copied": sorted(copied), "duplicates": duplicates}
    job.folder.write("shards", task, json.dumps(record).encode())


def _finish(job: Job) -> None:
    config, folder = job.config, job.folder
    training, duplicates, copied = 0, 0, set[int]()
    for task in range(len(job.tasks)):
        record = json.loads(folder.read("shards", task))
        training, duplicates = training + record["count"], duplicates + record["duplicates"]
        copied.update(record["copied"])
    if not training:
        text = ", ".join(map(str, config.text))
        raise InputError(
            f"no sentence pairs could be made from {text}; add text"
            if job.pairs
            else f"there is no text in {text}"
        )
    held_out, kept = job.plan.held_out, list(job.held_out.without(copied))
    before, after = (_letters(passage.text for passage in each) for each in (held_out, kept))
    for chunk in {passage.unit >> CHUNK_BITS for passage in kept}:
        removed = dedup.duplicates(job, chunk)
        kept = [passage for passage in kept if passage.unit not in removed]
    with folder.scratch() as scratch:
        test = (examples if job.pairs else tokenize).write_held_out(job, kept, scratch)
        if job.plan.writes_vocabulary:
            job.vocabulary.write(scratch)
        folder.publish(scratch)
    if config.test_fraction and not test:
        logger.warning(
            "nothing is held out: the text is too short, or all of it recurs in training"
        )
    summary = Prepared(
        len(job.vocabulary),
        "rows" if job.pairs else "tokens",
        training,
        test,
        job.plan.unknown,
        duplicates=None if config.dedup == "none" else duplicates,
        leaked=(before - after) / max(1, before),
    )
    folder.finish(summary._asdict())


def _letters(texts: Iterator[str]) -> int:
    return sum(len(word) for text in texts for word in text.split())


def _makes_pairs(config: PrepareConfig, given: Vocabulary | None) -> bool:
    """Tokens suit most runs. Pairs are for a command that asks for BERT's data."""
    if config.shard_format:
        return config.shard_format == "pairs"
    if not given:
        asked = config.vocab_size or config.origins.keys() & PAIR_OPTIONS
        return bool(asked) and config.tokenizer_type != "bpe"
    # More text for a folder of shards must be of their kind.
    folder = Path(config.tokenizer) if config.tokenizer else None
    beside_tokens = folder and any(folder.glob(f"*{SUFFIX}"))
    return given.is_wordpiece and (bool(config.origins.keys() & PAIR_OPTIONS) or not beside_tokens)


def _note_unused(config: PrepareConfig, given: Vocabulary | None, pairs: bool) -> None:
    if not pairs:
        reason = "these are token shards; for sentence pairs, give --shard_format pairs"
        config.note_unused(reason, *PAIR_OPTIONS)
    if given:
        reason = f"{'--tokenizer' if config.tokenizer else '--vocab_file'} gives the tokenizer"
        if config.vocab_size != len(given):
            config.note_unused(f"{reason}, with {len(given)} tokens", "vocab_size")
        if (config.tokenizer_type == "wordpiece") != given.is_wordpiece:
            config.note_unused(reason, "tokenizer_type")
