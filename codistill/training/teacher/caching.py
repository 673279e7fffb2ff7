"""Filling a cache. A block that is already there and sound is kept, so the work can be resumed."""

import dataclasses
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from tqdm import tqdm

from codistill.bert.batch import Batch, packing_order
from codistill.data.rows import Rows
from codistill.data.shards import Reader, find_shards, shards_vocabulary, source_folder
from codistill.errors import InputError
from codistill.flags import option
from codistill.losses import Projection, Shard
from codistill.losses.logits import row_chunks
from codistill.losses.sparse import top_k
from codistill.storage import await_file, lock
from codistill.training.models import limits_of
from codistill.training.precision import PrecisionName, autocast, choose_precision
from codistill.training.saved import SavedModel
from codistill.training.teacher.cache import MANIFEST, Cache
from codistill.training.teacher.choice import Teacher
from codistill.training.teacher.lesson import Stored
from codistill.training.teacher.stage import Stage


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    input_file: str = option("the shards: a folder, a glob or a zip")
    output_dir: Path | None = option("(default: teacher-cache, beside the shards)", None)
    top_k: int | None = option("store the k likeliest tokens, not hidden states", None, least=1)
    temperature: float | None = option("for --top_k, as in training (default: 1)", None, above=0)
    precision: PrecisionName = option("at which the teacher runs", "auto")
    store_as: Literal["fp16", "fp32"] = option("for hidden states", "fp16")
    batch_size: int = option("rows at a time", 64, least=1)

    def __post_init__(self) -> None:
        if self.temperature and not self.top_k:
            raise InputError("--temperature applies only with --top_k; hidden states suit any")


def fill_cache(
    saved: SavedModel, options: CacheOptions, device: torch.device, rank: int = 0, ranks: int = 1
) -> Cache:
    """Several processes share the blocks out, and need no process group."""
    model, source = saved.model(), options.input_file
    precision = choose_precision(options.precision, device, saved.config.hidden_size)
    teacher = Teacher.of(saved, model, precision)
    teacher.check_vocabulary(shards_vocabulary(source), source)
    shards = find_shards(source).training
    with closing(Reader(shards, limits_of(saved.config))) as reader, ExitStack() as stack:
        summaries = [list(reader.summary(n)) for n in range(len(shards))]
        if not any(rows for rows, *_ in summaries):
            raise InputError(f"no training rows in {source}")
        if options.top_k and options.top_k > saved.config.vocab_size:
            raise InputError(f"--top_k {options.top_k} is more than the teacher's vocabulary")
        cache = Cache(
            folder=options.output_dir or source_folder(source) / "teacher-cache",
            origin=teacher.origin,
            fingerprint=teacher.fingerprint,
            config=saved.config.to_json(),
            heads=list(teacher.heads),
            shards=summaries,
            precision=precision,
            stored_as="fp32" if options.top_k else options.store_as,
            top_k=options.top_k,
            temperature=(options.temperature or 1.0) if options.top_k else None,
        )
        if rank == 0:
            taken = f"another job is filling {cache.folder}; stop it, or use another --output_dir"
            stack.enter_context(lock(cache.folder / ".lock", taken))
        _claim(cache, saved, rank)
        if rank == 0 and not cache.top_k:
            decoder = zip(("weight", "bias"), model.decoder, strict=True)
            cache.write_decoder({k: v.detach().numpy() for k, v in decoder if v is not None})
        stage = Stage(model, precision)
        model.to(device)
        blocks = list(cache.blocks())[rank::ranks]
        for shard, block in tqdm(blocks, unit="block", disable=bool(rank) or None):
            rows = reader.block(shard, block)
            teacher.check_rows(rows, source)
            with suppress(InputError):
                cache.read(shard, block, rows)
                continue
            cache.write(shard, block, rows, _lessons(stage, rows, cache, options, device))
    return cache


def _claim(cache: Cache, saved: SavedModel, rank: int) -> None:
    folder = cache.folder
    if rank == 0 and not (folder / MANIFEST).exists():
        if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} is not empty; choose another --output_dir")
        cache.write_manifest()
    await_file(folder / MANIFEST, patience=600)
    found = dataclasses.replace(Cache.open(folder), origin=cache.origin)
    if changed := [name for name, value in vars(cache).items() if vars(found)[name] != value]:
        what = "another teacher" if "fingerprint" in changed else f"other {', '.join(changed)}"
        raise InputError(f"{folder} was begun with {what}; choose another --output_dir")
    if rank == 0 and saved.vocabulary:
        saved.vocabulary.write(folder)


def _lessons(
    stage: Stage, rows: Rows, cache: Cache, options: CacheOptions, device: torch.device
) -> Stored:
    order = packing_order(rows.lengths)  # Batches of like lengths, each already in its order.
    parts = []
    for first in range(0, rows.size, options.batch_size):
        piece = rows.take(order[first : first + options.batch_size])
        lesson = stage.teach(Batch.pack(*piece).to(device))
        if cache.top_k:
            with autocast(device, stage.precision):
                logits = Projection(lesson.pop("mlm"), *stage.model.decoder)
            best = cache.top_k, cache.temperature or 1.0, Shard()
            tokens, masses = zip(
                *(top_k(logits[c], *best) for c in row_chunks(logits)), strict=True
            )
            lesson |= {"tokens": torch.cat(tokens), "masses": torch.cat(masses)}
        floats = torch.float16 if cache.stored_as == "fp16" else torch.float32
        arrays = {
            name: values.to("cpu", torch.int32 if name == "tokens" else floats).numpy()
            for name, values in lesson.items()
        }
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise InputError(
                f"{cache.origin}'s predictions are not finite; check its weights, "
                "or use --precision fp32 --store_as fp32"
            )
        parts.append(Stored((piece.labels >= 0).sum(1), arrays))
    return Stored.join(parts).take(order.argsort())
