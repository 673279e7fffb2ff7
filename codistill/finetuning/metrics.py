"""The usual measures of classes, scores and tags, as fractions."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from statistics import mean

import numpy as np

_ENTITY_TAG = re.compile(r"O|[BIES](-.+)?")


def class_metrics(truth: Sequence[str], guesses: Sequence[str]) -> dict[str, float]:
    """With the labels 0 and 1, `f1` is that of 1."""
    hits = Counter(label for label, guess in zip(truth, guesses, strict=True) if label == guess)
    mentions = Counter(chain(truth, guesses))
    f1 = {label: 2 * hits[label] / count for label, count in mentions.items()}
    metrics = {"accuracy": hits.total() / len(truth), "macro_f1": mean(f1.values())}
    return metrics | ({"f1": f1.get("1", 0.0)} if mentions.keys() <= {"0", "1"} else {})


def score_metrics(truth: Sequence[float], guesses: Sequence[float]) -> dict[str, float]:
    return {
        "spearman": _correlation(_ranks(truth), _ranks(guesses)),
        "pearson": _correlation(np.array(truth), np.array(guesses)),
    }


def entity_metrics(
    truth: Sequence[Sequence[str]], guesses: Sequence[Sequence[str]]
) -> dict[str, float]:
    """An entity counts only if its type and both its ends are right, as in conlleval."""
    real, found = (
        {(row, *entity) for row, tags in enumerate(sentences) for entity in _entities(tags)}
        for sentences in (truth, guesses)
    )
    hits = len(real & found)
    return {
        "f1": 2 * hits / max(1, len(real) + len(found)),
        "precision": hits / max(1, len(found)),
        "recall": hits / max(1, len(real)),
    }


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether these are BIO, IOB1 or BIOES tags."""
    return all(map(_ENTITY_TAG.fullmatch, tags))


def _entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """The type, start and end of each. An I that continues nothing starts an entity."""
    start, current = 0, None
    for at, tag in enumerate([*tags, "O"]):
        prefix, _, kind = tag.partition("-")
        if current is not None and (prefix not in ("I", "E") or kind != current):
            yield current, start, at
            current = None
        if current is None and prefix != "O":
            start, current = at, kind
        if prefix in ("E", "S"):
            yield kind, start, at + 1
            current = None


def _ranks(values: Sequence[float]) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def _correlation(left: np.ndarray, right: np.ndarray) -> float:
    """Nothing correlates with a constant."""
    return float(np.corrcoef(left, right)[0, 1]) if np.ptp(left) and np.ptp(right) else 0.0
