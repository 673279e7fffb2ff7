"""80/10/10 masking, for `prepare`, for `--dynamic_masking` and for token shards."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from codistill.data.rows import Rows
from codistill.data.seeds import GOLDEN, split_mix
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError


@dataclass(frozen=True)
class Masker:
    mask_id: int
    separators: tuple[int, int]
    """[CLS] and [SEP], which are never masked."""
    replacements: np.ndarray
    """The tokens that may stand in for a masked one."""
    word_parts: tuple[np.ndarray, np.ndarray] | None = None
    """For whole-word masking, as the vocabulary gives them."""

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary, whole_words: bool) -> Self:
        ids = vocabulary.special_ids
        return cls(
            mask_id=ids["mask"],
            separators=(ids["cls"], ids["sep"]),
            replacements=np.delete(np.arange(len(vocabulary)), vocabulary.reserved_ids),
            word_parts=vocabulary.word_parts() if whole_words else None,
        )

    @classmethod
    def from_rows(cls, rows: Rows, vocab_size: int) -> Self:
        """Shards hold no vocabulary, but their rows give the special tokens away."""
        tokens, counts = np.unique(rows.input_ids[rows.labels >= 0], return_counts=True)
        if not len(tokens) or counts.max() < 0.5 * counts.sum():
            raise InputError(
                "--dynamic_masking cannot tell from the shards which token is [MASK]; "
                "pass --vocab_file"
            )
        mask_id = int(tokens[counts.argmax()])
        first = rows.original_ids[0]
        separators = int(first[0]), int(first[rows.lengths[0] - 1])
        replacements = np.setdiff1d(np.arange(1, vocab_size), [mask_id, *separators])
        return cls(mask_id, separators, replacements)

    def mask(
        self, rows: Rows, counts: np.ndarray, seed: int, keys: np.ndarray | None = None
    ) -> Rows:
        """Undo any masking, then mask `counts[n]` tokens of row n.

        A row's masks depend only on `seed` and on its key, which by default is its index.
        """
        tokens = rows.original_ids
        columns = np.arange(tokens.shape[1])
        # Position 0 cannot be stored: in a shard it ends the list of masked positions.
        eligible = (columns > 0) & (columns < rows.lengths[:, None])
        eligible &= (tokens != self.separators[0]) & (tokens != self.separators[1])
        noise = _noise(seed, np.arange(rows.size) if keys is None else keys, tokens.shape[1])
        priority = (noise >> np.uint64(1)).astype(np.int64)
        if self.word_parts is None:
            chosen = _choose_tokens(priority, eligible, counts)
        else:
            continuing, open_ended = (part.take(tokens, mode="clip") for part in self.word_parts)
            continues = continuing & np.roll(open_ended, 1, axis=1)
            chosen = _choose_words(priority, eligible, continues, counts)

        draw = split_mix(noise[chosen])
        fate, substitute = draw % np.uint64(10), draw // np.uint64(10)
        random = self.replacements[substitute % np.uint64(len(self.replacements))]
        masked = tokens.copy()
        masked[chosen] = np.where(
            fate < 8, self.mask_id, np.where(fate == 8, random, tokens[chosen])
        )
        return rows._replace(input_ids=masked, labels=np.where(chosen, tokens, -1))


def _choose_tokens(priority: np.ndarray, eligible: np.ndarray, counts: np.ndarray) -> np.ndarray:
    ranked = np.sort(np.where(eligible, priority, -1), axis=1)[:, ::-1]
    lowest = ranked[np.arange(len(counts)), np.maximum(counts, 1) - 1]
    return eligible & (priority >= lowest[:, None]) & (counts > 0)[:, None]


def _choose_words(
    priority: np.ndarray, eligible: np.ndarray, continues: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Take words in order of priority, passing over those too long for what is left."""
    height, width = priority.shape
    row = np.arange(height)
    starts = ~(continues & np.roll(eligible, 1, axis=1))
    word = np.maximum.accumulate(np.where(starts, np.arange(width), 0), axis=1)
    sizes = np.zeros_like(priority)  # Each word's length, at its first piece.
    np.add.at(sizes, (row[:, None], word), eligible)
    taken, left = np.zeros_like(eligible), counts.copy()
    for candidate in np.argsort(np.where(sizes > 0, -priority, 1), axis=1).T:
        size = sizes[row, candidate]
        taken[row, candidate] = fits = size <= left
        left -= size * fits
        if not left.any():
            break
    return eligible & np.take_along_axis(taken, word, axis=1)


def _noise(seed: int, keys: np.ndarray, width: int) -> np.ndarray:
    """64 random bits for each cell, from its own coordinates, whichever rows come with it."""
    keys = split_mix(split_mix(keys.astype(np.uint64)) ^ np.uint64(seed))
    return split_mix(keys[:, None] + np.arange(width, dtype=np.uint64) * GOLDEN)
