"""Loss and accuracy on held-out rows."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import ProcessGroup

from codistill.bert.base import Bert
from codistill.bert.batch import Batch
from codistill.bert.config import BertConfig
from codistill.data.hdf5 import Limits
from codistill.data.rows import Rows
from codistill.data.shards import Reader, Shard
from codistill.losses.logits import row_chunks
from codistill.training.precision import autocast


def limits_of(config: BertConfig) -> Limits:
    segments = getattr(config, "type_vocab_size", None)
    return Limits(config.vocab_size, config.max_position_embeddings, segments)


def held_out_rows(
    shards: Sequence[Shard], config: BertConfig, most: int, batch_size: int
) -> Iterator[Rows]:
    """The first `most` rows of `shards`, in batches, with the masks that they were saved with."""
    reader = Reader(shards, limits_of(config))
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
    model: Bert, batches: Iterable[Rows], precision: str, group: ProcessGroup | None = None
) -> dict[str, float]:
    """Means over masked tokens and over sequences. With `group`, over all its ranks' batches."""
    device = next(model.parameters()).device
    sums = torch.zeros(2, 3, dtype=torch.float64, device=device)  # [head, (rows, loss, hits)]
    was_training = model.training
    model.eval()
    for rows in batches:
        batch = Batch.pack(*rows).to(device)
        with autocast(device, precision):
            outputs = model(batch)
        for n, head in enumerate(model.heads):
            for chunk in row_chunks(outputs[head]):
                logits, labels = outputs[head][chunk].float(), batch.labels[head][chunk]
                sums[n, 0] += len(labels)
                sums[n, 1] += F.cross_entropy(logits, labels, reduction="sum")
                sums[n, 2] += (logits.argmax(1) == labels).sum()
    model.train(was_training)
    if group is not None:
        dist.all_reduce(sums, group=group)
    (mlm_loss, mlm_accuracy), (_, nsp_accuracy) = (sums[:, 1:] / sums[:, :1].clamp(min=1)).tolist()
    results = {"eval_mlm_loss": mlm_loss, "eval_mlm_accuracy": mlm_accuracy}
    return results | ({"eval_nsp_accuracy": nsp_accuracy} if "nsp" in model.heads else {})
