"""The metrics, against worked examples and seqeval."""

import random
from collections import Counter

import pytest
from seqeval import metrics as seqeval

from codistill.finetuning.metrics import (
    class_metrics,
    entity_metrics,
    marks_entities,
    score_metrics,
)


@pytest.mark.parametrize(
    "names", [("0", "1"), ("not_equivalent", "equivalent"), ("False", "True"), ("ham", "spam")]
)
def test_two_classes_have_the_positive_ones_f1(names):
    truth, guesses = ([names[int(n)] for n in digits] for digits in ("111100", "111010"))
    expected = {"accuracy": 4 / 6, "f1": 3 / 4, "macro_f1": 5 / 8, "matthews_correlation": 1 / 4}
    assert class_metrics(truth, guesses, sorted(names)) == pytest.approx(expected)


def test_scores_with_ties():
    expected = {"spearman": 0.9**0.5, "pearson": 6 / 45**0.5}
    assert score_metrics([1, 2, 3, 4], [0, 1, 1, 4]) == pytest.approx(expected)


def test_a_constant_guess_correlates_with_nothing():
    assert score_metrics([1.0, 2.0, 3.0], [2.0] * 3) == {"spearman": 0, "pearson": 0}


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entities_in_tags_that_may_be_ill_formed(prefixes):
    rng = random.Random(0)
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("per", "creative-work"))]
    assert marks_entities(Counter(tags)) and not marks_entities(Counter(["O", "NOUN", "VERB", "X"]))
    for _ in range(20):
        truth = [rng.choices(tags, k=rng.randint(1, 8)) for _ in range(10)]
        guesses = [[rng.choice([tag, tag, rng.choice(tags)]) for tag in row] for row in truth]
        expected = {
            "f1": seqeval.f1_score(truth, guesses),
            "precision": seqeval.precision_score(truth, guesses),
            "recall": seqeval.recall_score(truth, guesses),
        }
        assert entity_metrics(truth, guesses) == pytest.approx(expected)


@pytest.mark.parametrize(
    "tags",
    [
        "B-x I-x I-x B-x O",
        "B-x M-x E-x S-x O",
        "B-x I-x L-x U-x O",
        "b_x i_x i_x b_x o",
        "x-B x-I x-I x-B O",
        "B M E S O",
    ],
)
def test_every_scheme_gives_the_same_entities(tags):
    truth = tags.split()
    guess = [*truth[:3], truth[4], truth[4]]
    assert entity_metrics([truth], [guess]) == {"f1": 2 / 3, "precision": 1, "recall": 0.5}
