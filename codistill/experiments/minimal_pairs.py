"""BLiMP and other minimal pairs: whether a model prefers the grammatical sentence of each.

A sentence's score is its pseudo-log-likelihood (Salazar et al., 2020): each token is masked in
turn, and the log probabilities of the right tokens are added up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from codistill.data.text.records import read_records
from codistill.errors import InputError
from codistill.eval.progress import Progress
from codistill.finetuning.rows import TokenRow, encode_texts, inference_batches, pack
from codistill.finetuning.tasks import Split
from codistill.job.finetune import Finetuner, diverged, vocabulary_of
from codistill.losses.logits import row_chunks
from codistill.models.base import Bert
from codistill.ops.transfer import send

COLUMNS = ("sentence_good", "sentence_bad")


@dataclass(frozen=True)
class MinimalPairs:
    folder: Path
    paradigms: dict[str, list[list[str]]]
    """By file, the good and the bad sentence of each pair."""
    metric = "accuracy"

    def describe(self) -> str:
        pairs = sum(map(len, self.paradigms.values()))
        return f"{pairs:,} minimal pairs from {len(self.paradigms):,} file(s), with no fine-tuning"


def read_pairs(folder: Path, files: Sequence[Path], most: int | None) -> MinimalPairs:
    """The first `most` pairs of each file."""
    paradigms = {}
    for path in files:
        records = islice(read_records(path, columns=COLUMNS), most)
        if not (pairs := [[record[column] for column in COLUMNS] for record in records]):
            raise InputError(f"{path} has no rows")
        for number, pair in enumerate(pairs, 1):
            if not all(isinstance(text, str) and text.strip() for text in pair):
                raise InputError(f"{path}, row {number}: expected two sentences")
        paradigms[path.relative_to(folder).as_posix()] = pairs
    return MinimalPairs(folder, paradigms)


def judge(finetuner: Finetuner, pairs: MinimalPairs, progress: Progress) -> dict[str, float]:
    """The mean accuracy over the files, then each file's. A tie counts as half right.

    A model without a masked-LM head gets no metrics.
    """
    model, vocabulary = finetuner.saved.model(needs_head=False), vocabulary_of(finetuner.saved)
    if not model.heads:
        return {}
    texts = [[text] for each in pairs.paradigms.values() for pair in each for text in pair]
    rows = encode_texts(Split(pairs.folder, texts, []), vocabulary, finetuner.max_length, False)
    # Equal rows are scored once, so that rounding cannot break a tie.
    places = {ids: at for at, ids in enumerate(dict.fromkeys(tuple(row.ids) for row in rows))}
    scores = pseudo_log_likelihoods(
        model.to(finetuner.device), list(places), vocabulary.special_ids["mask"], progress
    )
    if not scores.isfinite().all():
        raise diverged(finetuner.saved.origin)
    good, bad = scores[[places[tuple(row.ids)] for row in rows]].view(-1, 2).T
    right = ((good - bad).sign() / 2 + 0.5).split(list(map(len, pairs.paradigms.values())))
    each = {name: float(part.mean()) for name, part in zip(pairs.paradigms, right, strict=True)}
    return {pairs.metric: fmean(each.values()), **each}


@torch.no_grad()
def pseudo_log_likelihoods(
    model: Bert, sentences: Sequence[Sequence[int]], mask: int, progress: Progress
) -> Tensor:
    """Each sentence starts and ends with a special token, which is not scored."""
    device, sums = next(model.parameters()).device, torch.zeros(len(sentences), dtype=torch.float64)
    with progress.bar(f"{len(sentences):,} sentences on {device}", len(sentences)) as bar:
        for first in range(0, len(sentences), 1000):  # This bounds the memory for masked copies.
            group = range(first, min(first + 1000, len(sentences)))
            hidden = [(n, at) for n in group for at in range(1, len(sentences[n]) - 1)]
            copies = [_masked(sentences[n], at, mask) for n, at in hidden]
            for chosen in inference_batches(copies):
                logits = model(pack([copies[at] for at in chosen]).to(device))["mlm"]
                places = [hidden[at] for at in chosen]
                truth = send(torch.tensor([[sentences[n][at]] for n, at in places]), device)
                parts = [logits[c].log_softmax(1).gather(1, truth[c]) for c in row_chunks(logits)]
                owners = torch.tensor([n for n, _ in places])
                sums.index_add_(0, owners, torch.cat(parts).cpu().double()[:, 0])
            bar.update(len(group))
    return sums


def _masked(ids: Sequence[int], at: int, mask: int) -> TokenRow:
    return TokenRow([*ids[:at], mask, *ids[at + 1 :]], [0] * len(ids), [at])
