"""The usual measures of classes, scores and tags, as fractions."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

from scipy import stats
from sklearn import metrics

_PART, _KIND = r"(?P<part>[BIESMLUW])", r"(?P<kind>.+)"
_ENTITY_TAGS = (
    re.compile(rf"{_PART}([-_]{_KIND})?", re.IGNORECASE),
    re.compile(rf"{_KIND}[-_]{_PART}"),
)
_AS_BIOES = str.maketrans("MLUW", "IESS")
_OUTSIDE = ("O", "o", "0", "_", "-")
_NEGATIVE = re.compile(r"no[nt]?([-_ ].*)?|neg(ative)?|false|un.*|0", re.IGNORECASE)


def class_metrics(
    truth: Sequence[str], guesses: Sequence[str], names: Sequence[str]
) -> dict[str, float]:
    """Of two classes, `f1` is that of the second, unless only its name is a negative."""
    with warnings.catch_warnings(action="ignore"):  # A score with no meaning is 0.
        found = {
            "accuracy": metrics.accuracy_score(truth, guesses),
            "macro_f1": metrics.f1_score(truth, guesses, average="macro"),
            "matthews_correlation": metrics.matthews_corrcoef(truth, guesses),
        }
        if len(names) == 2:
            positive = min(names[::-1], key=lambda name: bool(_NEGATIVE.fullmatch(name)))
            found["f1"] = metrics.f1_score(truth, guesses, labels=[positive], average="macro")
    return {name: float(value) for name, value in found.items()}


def score_metrics(truth: Sequence[float], guesses: Sequence[float]) -> dict[str, float]:
    """Nothing correlates with a constant."""
    varied = len(set(truth)) > 1 and len(set(guesses)) > 1
    measures = {"spearman": stats.spearmanr, "pearson": stats.pearsonr}
    return {name: float(f(truth, guesses)[0]) if varied else 0.0 for name, f in measures.items()}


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


def is_entity_tag(tag: str) -> bool:
    """Whether it is of the scheme BIO, IOB1, BIOES, BMES or BILOU."""
    return tag == "O" or any(pattern.fullmatch(tag) for pattern in _ENTITY_TAGS)


def marks_entities(tags: Counter[str]) -> bool:
    """Whether most kinds of tag are of such a scheme, or most words are O, as with bare types."""
    fitting = [tag for tag in tags if is_entity_tag(tag)]
    return 2 * tags["O"] > tags.total() or 2 * len(fitting) > len(tags)


def split_tag(tag: str) -> tuple[str, str]:
    """Its letter in BIOES, and its entity's type. A bare type is inside an entity."""
    for pattern in _ENTITY_TAGS:
        if found := pattern.fullmatch(tag):
            return found["part"].upper().translate(_AS_BIOES), found["kind"] or ""
    return ("O", "") if tag in _OUTSIDE else ("I", tag)


def _entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """The type, start and end of each. An I that continues nothing starts an entity.

    seqeval has no release since 2020, and misreads BMES and BILOU. The tests compare with it.
    """
    start, current = 0, None
    for at, (part, kind) in enumerate(map(split_tag, [*tags, "O"])):
        if current is not None and (part not in ("I", "E") or kind != current):
            yield current, start, at
            current = None
        if current is None and part != "O":
            start, current = at, kind
        if part in ("E", "S"):
            yield kind, start, at + 1
            current = None
