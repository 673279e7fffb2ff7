"""Samples from token shards: a window of the stream, cut at its documents' ends, and masked."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from codistill.data.loader import Request, SampleSource
from codistill.data.masking import Masker
from codistill.data.rows import Rows
from codistill.data.seeds import split_mix
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.streaming import File
from codistill.data.shards.tokens import Header, TokenStream
from codistill.errors import InputError

_FEISTEL_ROUNDS = 4
_SHORTEST = 5  # Any shorter, and a window could hold only a [SEP] and a [CLS].


class TokenSamples(SampleSource):
    """A sample has at most `length` tokens, in a row for each document that it touches.

    Every epoch cuts the stream at other places, and visits the windows in another order.
    An argument that is None takes the value that the shards were prepared with.
    """

    def __init__(
        self,
        paths: Sequence[File],
        headers: Sequence[Header],
        limits: Limits,
        length: int | None = None,
        masked_lm_prob: float | None = None,
        whole_words: bool = False,
    ) -> None:
        first = headers[0]
        if limits.vocabulary is None:
            raise InputError(
                f"{paths[0]} has no tokenizer beside it, and the model has none; "
                "give the one that made it as --vocab_file"
            )
        for path, header in zip(paths, headers, strict=True):
            limits.check_tokenizer(header.tokenizer, f"{path}: ")
        if length is not None and not _SHORTEST <= length <= limits.max_length:
            raise InputError(
                f"--max_seq_length {length} must be at least {_SHORTEST}, and no more than the "
                f"{limits.max_length} tokens that the model takes"
            )
        self.stream, self.vocab_size = TokenStream(paths, headers), limits.vocab_size
        self.length = length or min(first.max_seq_length, limits.max_length)
        self.masked_lm_prob = masked_lm_prob or first.masked_lm_prob
        self.whole_words = whole_words or first.whole_word_masking
        self.masker = Masker.from_vocabulary(limits.vocabulary, self.whole_words)
        # A window that starts and ends inside documents needs one more [CLS] and one more [SEP].
        self.width = max(1, min(self.length - 2, self.stream.size))
        self.samples_per_epoch = self.stream.size // self.width

    @property
    def remote(self) -> bool:
        return self.stream.remote

    def read(self, request: Request) -> Rows:
        first, size = request.own_slice()
        samples = np.arange(first, first + size, dtype=np.uint64)
        epochs, places = np.divmod(samples, np.uint64(self.samples_per_epoch))
        keys = split_mix(split_mix(epochs) ^ np.uint64(request.seed))
        windows = _shuffled(places, self.samples_per_epoch, keys)
        end = np.uint64(self.stream.size)
        starts = (keys % end + windows * np.uint64(self.width)) % end
        tokens = self.stream.read(starts.astype(int), self.width)
        return self._rows(tokens, request.seed, samples, request.extra_masking)

    def in_order(self, most: int, batch_size: int) -> Iterator[Rows]:
        """The first `most` samples from the stream's start, with the same masks every time."""
        count = min(most, -(-self.stream.size // self.width))
        with closing(self):
            for first in range(0, count, batch_size):
                samples = np.arange(first, min(count, first + batch_size))
                tokens = self.stream.read(starts := samples * self.width, self.width)
                past_end = starts[:, None] + np.arange(self.width) >= self.stream.size
                tokens[past_end] = self.masker.separators[1]
                if (rows := self._rows(tokens, 0, samples.astype(np.uint64))).size:
                    yield rows

    def close(self) -> None:
        self.stream.close()

    def _rows(self, tokens: np.ndarray, seed: int, samples: np.ndarray, extra: float = 0.0) -> Rows:
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            raise InputError(
                f"a shard in {self.stream.paths[0].parent} has a token id outside the model's "
                f"vocab_size of {self.vocab_size}; `codistill inspect` finds a damaged one"
            )
        cls, sep = self.masker.separators
        text = (tokens != cls) & (tokens != sep)
        edges = np.diff(text, axis=1, prepend=False, append=False)
        windows, columns = np.nonzero(edges)  # In pairs: where a row's text starts, and stops.
        sizes = columns[1::2] - columns[::2]
        ids = np.zeros((len(sizes), sizes.max(initial=0) + 2), np.int32)
        ids[:, 1:][np.arange(ids.shape[1] - 1) < sizes[:, None]] = tokens[text]
        ids[:, 0], ids[np.arange(len(sizes)), sizes + 1] = cls, sep
        zeros = np.zeros(ids.shape, np.int8)
        rows = Rows(ids, zeros, sizes + 2, np.full_like(ids, -1), zeros[:, 0])

        keys = samples[windows[::2]] + (columns[::2].astype(np.uint64) << np.uint64(48))
        # Rounding at random keeps the rate right in short rows too.
        chance = split_mix(keys ^ np.uint64(seed)) / 2.0**64
        counts = np.minimum(sizes * (self.masked_lm_prob + extra) + chance, sizes).astype(int)
        return self.masker.mask(rows, counts, seed, keys)


def _shuffled(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Each key's permutation of `range(count)`, at `places`. It needs no table, however long.

    A Feistel network permutes a square that holds the range. What lands outside goes round again.
    """
    side = np.uint64(math.isqrt(count - 1) + 1)
    results, pending = places.copy(), np.arange(len(places))
    while len(pending):
        left, right = np.divmod(results[pending], side)
        for turn in range(_FEISTEL_ROUNDS):
            step = split_mix((keys[pending] + np.uint64(turn << 56)) ^ right) % side
            left, right = right, (left + step) % side
        results[pending] = left * side + right
        pending = pending[results[pending] >= count]
    return results
