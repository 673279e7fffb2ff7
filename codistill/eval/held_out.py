"""Loss and accuracy on held-out rows."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from codistill.data.rows import Rows
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import Reader, Shard, find_shards, shards_vocabulary
from codistill.data.shards.tokens import Header
from codistill.data.tokenizer.vocabulary import Vocabulary, check_same_vocabulary
from codistill.data.windows import TokenSamples
from codistill.distributed.teams import Teams
from codistill.eval.agreement import Agreement
from codistill.losses import VocabShard
from codistill.losses.logits import row_chunks, shard_of
from codistill.losses.sparse import argmax, log_probabilities
from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.optim.precision import autocast


class HeldOut(NamedTuple):
    """One source's."""

    name: str
    share: float
    batches: list[Rows]


def combined(sources: Sequence[HeldOut], results: Sequence[dict[str, float]]) -> dict[str, float]:
    """Means that weigh the sources as training does, and then each source's own loss."""
    if len(sources) == 1:
        return results[0]
    each, total = list(zip(sources, results, strict=True)), sum(s.share for s in sources)
    means = {key: sum(s.share * own[key] for s, own in each) / total for key in results[0]}
    return means | {f"eval_mlm_loss/{s.name}": own["eval_mlm_loss"] for s, own in each}


def checksum(sources: Sequence[HeldOut]) -> int:
    """Of the rows and their masks, however they are batched."""
    tokens = labels = 0
    for rows in (rows for source in sources for rows in source.batches):
        used = np.arange(rows.input_ids.shape[1]) < rows.lengths[:, None]
        tokens = zlib.crc32(rows.input_ids[used].astype(np.int64).data, tokens)
        labels = zlib.crc32(rows.labels[used].astype(np.int64).data, labels)
    return tokens << 32 | labels


def evaluation_shards(source: str, vocabulary: Vocabulary | None, owner: str) -> list[Shard]:
    """The held-out shards in `source`, which must have `owner`'s vocabulary."""
    check_same_vocabulary(shards_vocabulary(source), source, vocabulary, owner)
    return find_shards(source).for_evaluation


def held_out_rows(
    shards: Sequence[Shard], limits: Limits, most: int, batch_size: int, length: int | None = None
) -> Iterator[Rows]:
    """The first `most` rows of `shards`, in batches, with the masks that they were saved with.

    Token shards give samples of `length` tokens, with masks that are the same every time.
    """
    if shards and shards[0].holds_tokens:
        paths = [shard.path for shard in shards]
        samples = TokenSamples(paths, list(map(Header.read, paths)), limits, length)
        yield from samples.in_order(most, batch_size)
        return
    reader = Reader(shards, limits)
    try:
        for block in reader.in_order():
            block = block.take(slice(most))
            for first in range(0, block.size, batch_size):
                yield block.take(slice(first, first + batch_size))
            most -= block.size
            if not most:
                break
    finally:
        reader.close()


@torch.no_grad()
def evaluate(
    model: Bert, batches: Iterable[Rows | None], precision: str, teams: Teams | None = None
) -> dict[str, float]:
    """Means over masked tokens and over sequences. With `teams`, over a whole team's batches.

    For None the model runs but nothing counts, which keeps a sharded model's ranks in step.
    """
    device = next(model.parameters()).device
    sums = torch.zeros(2, 3, dtype=torch.float64, device=device)  # [head, (rows, loss, hits)]
    agreement = Agreement(teams) if teams and teams.num_teams > 1 else None
    was_training = model.training
    model.eval()
    for rows in batches:
        batch = Batch.pack(*rows or Rows.filler()).to(device)
        with autocast(device, precision):
            outputs = model(batch)
        for n, head in enumerate(model.heads if rows else ("mlm",)):
            logits, columns = outputs[head], shard_of(outputs[head])
            labels = columns.all_rows(batch.labels[head])
            for chunk in row_chunks(logits):
                part = logits[chunk].float(), labels[chunk], columns
                sums[n] += _score(*part)
                if agreement and head == "mlm":
                    agreement.add(*part)
    model.train(was_training)
    if teams:
        dist.all_reduce(sums, group=teams.team_group)
    (mlm_loss, mlm_accuracy), (_, nsp_accuracy) = (sums[:, 1:] / sums[:, :1].clamp(min=1)).tolist()
    results = {"eval_mlm_loss": mlm_loss, "eval_mlm_accuracy": mlm_accuracy}
    results |= {"eval_nsp_accuracy": nsp_accuracy} if "nsp" in model.heads else {}
    return results | (agreement.results() if agreement else {})


def _score(logits: Tensor, labels: Tensor, columns: VocabShard) -> Tensor:
    """The rows, their summed cross-entropy, and how many were guessed right."""
    losses = -log_probabilities(logits, labels[:, None], columns)[:, 0]
    hits = argmax(logits, columns) == labels
    return torch.stack((torch.ones_like(losses), losses, hits)).sum(1)
