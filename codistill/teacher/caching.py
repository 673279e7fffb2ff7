"""Filling a cache. A block that is already there and sound is kept, so the work can be resumed."""

import dataclasses
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from codistill.data.rows import Rows
from codistill.data.shards.reader import Reader, find_shards, shards_vocabulary
from codistill.data.shards.sources import source_folder
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.losses import LazyLogits, Logits, VocabShard
from codistill.losses.logits import row_chunks
from codistill.losses.sparse import top_k
from codistill.models.base import Bert
from codistill.models.batch import Batch, packing_order
from codistill.models.config import limits_of
from codistill.optim.precision import autocast, choose_precision
from codistill.storage.local import await_file, lock
from codistill.teacher.cache import MANIFEST, Cache
from codistill.teacher.config import CacheConfig
from codistill.teacher.output import StoredOutput, TeacherOutput
from codistill.teacher.source import resized_decoder
from codistill.teacher.spec import TeacherSpec
from codistill.teacher.stage import Stage


def cache_folder(config: CacheConfig) -> Path:
    folder = config.output_dir or source_folder(config.input_file) / "teacher-cache"
    if not isinstance(folder, Path):
        raise InputError(
            f"a cache cannot lie beside {config.input_file}; give a local --output_dir"
        )
    return folder


def fill_cache(
    model: Bert,
    teacher: TeacherSpec,
    config: CacheConfig,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
) -> Cache:
    """Several processes share the blocks out, and need no process group."""
    source, folder = config.input_file, cache_folder(config)
    if not model.heads:
        raise InputError(
            f"{teacher.origin} has no masked-LM head, and a cache holds only masked tokens; "
            "give it to `codistill train` as --teacher"
        )
    if not model.config.unpadded and not config.top_k:
        raise InputError(
            f"{teacher.origin} runs through transformers, so only its likeliest tokens can be "
            "cached; pass --top_k"
        )
    precision = choose_precision(config.precision, device, model.config.hidden_size)
    teacher.check_vocabulary(shards_vocabulary(source), source)
    shards = find_shards(source).training
    if shards and shards[0].holds_tokens:
        raise InputError(
            f"{source} holds token shards, whose masks are new every time, so no cache can serve "
            "them; give `codistill train` the --teacher itself, or prepare --shard_format pairs"
        )
    limits = limits_of(model.config, vocabulary=teacher.vocabulary)
    with closing(Reader(shards, limits)) as reader, ExitStack() as stack:
        summaries = [list(reader.summary(n)) for n in range(len(shards))]
        if not any(rows for rows, *_ in summaries):
            raise InputError(f"no training rows in {source}")
        if config.top_k and config.top_k > teacher.classes:
            raise InputError(f"--top_k {config.top_k} is more than the teacher's vocabulary")
        cache = Cache(
            folder=folder,
            origin=teacher.origin,
            fingerprint=teacher.fingerprint,
            config=model.config.to_json(),
            heads=list(teacher.heads),
            shards=summaries,
            precision=precision,
            stored_as="fp32" if config.top_k else config.store_as or "fp16",
            top_k=config.top_k,
            temperature=(config.temperature or 1.0) if config.top_k else None,
        )
        if rank == 0:
            taken = f"another job is filling {cache.folder}; stop it, or use another --output_dir"
            stack.enter_context(lock(cache.folder / ".lock", taken))
        _claim(cache, teacher.vocabulary, rank)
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
            cache.write(
                shard, block, rows, _outputs(stage, rows, cache, config, device, teacher.classes)
            )
    return cache


def _claim(cache: Cache, vocabulary: Vocabulary | None, rank: int) -> None:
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
    if rank == 0 and vocabulary:
        vocabulary.write(folder)


def _outputs(
    stage: Stage, rows: Rows, cache: Cache, config: CacheConfig, device: torch.device, classes: int
) -> StoredOutput:
    order = packing_order(rows.lengths)  # Batches of like lengths, each already in its order.
    parts = []
    for first in range(0, rows.size, config.batch_size):
        batch = rows.take(order[first : first + config.batch_size])
        output = stage.predict(Batch.pack(*batch).to(device))
        if cache.top_k:
            logits = _pop_logits(output, stage, classes)
            best = cache.top_k, cache.temperature or 1.0, VocabShard()
            tokens, masses = zip(
                *(top_k(logits[c], *best) for c in row_chunks(logits)), strict=True
            )
            output |= {"tokens": torch.cat(tokens), "masses": torch.cat(masses)}
        floats = torch.float16 if cache.stored_as == "fp16" else torch.float32
        arrays = {
            name: values.to("cpu", torch.int32 if name == "tokens" else floats).numpy()
            for name, values in output.items()
        }
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise InputError(
                f"{cache.origin}'s predictions are not finite; check its weights, "
                "or use --precision fp32 --store_as fp32"
            )
        parts.append(StoredOutput((batch.labels >= 0).sum(1), arrays))
    return StoredOutput.join(parts).take(order.argsort())


def _pop_logits(output: TeacherOutput, stage: Stage, classes: int) -> Logits:
    if "logits" in output:
        return output.pop("logits")[:, :classes]
    with autocast(output["mlm"].device, stage.precision):
        return LazyLogits(output.pop("mlm"), *resized_decoder(classes, *stage.model.decoder))
