"""A model's predictions for masked words, in a form for people to read."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from codistill.data.rows import Rows
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.losses import dense
from codistill.models.base import Bert
from codistill.models.batch import Batch

_SHOWN = 3


@torch.no_grad()
def show_predictions(model: Bert, vocabulary: Vocabulary, ids: list[int]) -> str:
    """The text of `ids`, then a line of predictions for each [MASK] in it."""
    mask, spelt = vocabulary.special_ids["mask"], vocabulary.special_tokens["mask_token"]
    text = " ".join(vocabulary.decode(ids[1:-1]).replace(spelt, " [MASK]").split())
    if mask not in ids:
        raise InputError(f"there is no [MASK] in {text!r}")
    if len(ids) > model.config.max_length:
        raise InputError(f"the model takes {model.config.max_length} tokens at most")
    tokens = np.array([ids])
    labels = np.where(tokens == mask, 0, -1)
    batch = Batch.pack(tokens, np.zeros_like(tokens), np.array([len(ids)]), labels, np.zeros(1))
    best = dense(model(batch)["mlm"])[:, : len(vocabulary)].softmax(1).topk(_SHOWN)
    if not best.values.isfinite().all():
        raise InputError("the model's predictions are not finite; try an earlier --step")
    lines = [text]
    for chances, ids in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        shown = (f"{_shown(vocabulary, n)} {p:.0%}" for n, p in zip(ids, chances, strict=True))
        lines.append(f"  -> {', '.join(shown)}")
    return "\n".join(lines)


def held_out_prompts(
    batches: Iterable[Rows], vocabulary: Vocabulary
) -> Iterator[tuple[list[int], str]]:
    """The longer segment of each batch's first row, with a word near its middle hidden."""
    cls, sep, mask = (vocabulary.special_ids[role] for role in ("cls", "sep", "mask"))
    continues = vocabulary.word_parts()[0]
    for rows in batches:
        tokens = rows.original_ids[0, 1 : rows.lengths[0]]
        segments = np.split(tokens, np.flatnonzero(tokens == sep) + 1)
        ids = [cls, *max(segments, key=len).tolist()]
        pieces = [_shown(vocabulary, token) for token in ids]
        whole = (n for n in range(1, len(ids) - 1) if not continues[ids[n : n + 2]].any())
        if words := [n for n in whole if pieces[n].isalpha()]:
            hidden = words[len(words) // 2]
            ids[hidden] = mask
            yield ids, pieces[hidden]


def _shown(vocabulary: Vocabulary, token: int) -> str:
    return vocabulary.decode([token]).strip() or vocabulary.tokens[token]
