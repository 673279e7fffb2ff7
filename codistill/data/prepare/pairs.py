"""Sentence pairs for next-sentence prediction."""

from array import array
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

_TRIES = 10


class Span(NamedTuple):
    """Consecutive sentences as token ids, with their passage's document and place."""

    sentences: list[array]
    document: int
    start: int
    stop: int


class Pair(NamedTuple):
    first: array
    second: array
    is_random: bool


def make_pairs(
    spans: Sequence[Span], max_tokens: int, short_seq_prob: float, rng: Random
) -> Iterator[Pair]:
    """Cover each span with pairs of at most `max_tokens` tokens, half of them random."""
    for span in spans:
        sentences, at = span.sentences, 0
        while at < len(sentences):
            target = rng.randint(2, max_tokens) if rng.random() < short_seq_prob else max_tokens
            stop = max(_reach(sentences, at, target), min(at + 2, len(sentences)))
            cut = rng.randint(at + 1, max(at + 1, stop - 1))
            first, second = _join(sentences[at:cut]), None
            if cut == stop or rng.random() < 0.5:
                second = _unrelated(spans, span, cut, target - len(first), rng)
            if second:
                yield _truncated(first, second, True, target)
                at = cut  # The true continuation was not used, so it starts the next pair.
            else:
                if cut < stop:
                    yield _truncated(first, _join(sentences[cut:stop]), False, target)
                at = stop


def _unrelated(
    spans: Sequence[Span], span: Span, cut: int, wanted: int, rng: Random
) -> array | None:
    """Text that does not continue `span` at `cut`: from another document, if one turns up."""
    for attempt in range(2 * _TRIES):
        other = rng.choice(spans)
        same_document = other.document == span.document
        if other is span or (same_document and attempt < _TRIES):
            continue
        at = rng.randrange(len(other.sentences))
        follows = same_document and at == 0 and other.start == span.stop
        if not follows and other.sentences[at : at + 1] != span.sentences[cut : cut + 1]:
            return _join(other.sentences[at : _reach(other.sentences, at, wanted)])
    return None


def _reach(sentences: list[array], start: int, tokens: int) -> int:
    """Where to stop so as to have `tokens` tokens, and at least one sentence."""
    for stop in range(start, len(sentences)):
        tokens -= len(sentences[stop])
        if tokens <= 0:
            break
    return stop + 1


def _join(sentences: list[array]) -> array:
    return array("i", b"".join(sentences))


def _truncated(first: array, second: array, is_random: bool, limit: int) -> Pair:
    """Shorten the longer side, from the outside, so that a true pair stays continuous."""
    keep = min(len(first), max(limit // 2, limit - len(second)))
    return Pair(first[-keep:], second[: limit - keep], is_random)
