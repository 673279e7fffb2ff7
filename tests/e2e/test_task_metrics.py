"""Our metrics equal scikit-learn's, SciPy's and seqeval's."""

import random

import pytest
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from codistill.finetuning.metrics import (
    class_metrics,
    entity_metrics,
    marks_entities,
    score_metrics,
)


@pytest.mark.parametrize("names", ["01", "abcdefghijklmnopq"])
def test_classes(names):
    rng = random.Random(0)
    for _ in range(5):
        truth, guesses = (rng.choices(names, k=20) for _ in range(2))
        expected = {
            "accuracy": sklearn.accuracy_score(truth, guesses),
            "macro_f1": sklearn.f1_score(truth, guesses, average="macro"),
        }
        if names == "01":
            expected["f1"] = sklearn.f1_score(truth, guesses, pos_label="1")
        assert class_metrics(truth, guesses) == pytest.approx(expected)


def test_scores_with_ties():
    rng = random.Random(0)
    for _ in range(5):
        truth = [rng.randrange(6) / 2 for _ in range(30)]
        guesses = [round(value + rng.gauss(0, 2)) for value in truth]
        expected = {
            "spearman": stats.spearmanr(truth, guesses).statistic,
            "pearson": stats.pearsonr(truth, guesses).statistic,
        }
        assert score_metrics(truth, guesses) == pytest.approx(expected)


def test_a_constant_guess_correlates_with_nothing():
    assert score_metrics([1.0, 2.0, 3.0], [2.0] * 3) == {"spearman": 0, "pearson": 0}


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entities_in_tags_that_may_be_ill_formed(prefixes):
    rng = random.Random(0)
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("per", "creative-work"))]
    assert marks_entities(tags) and not marks_entities(["O", "NOUN"])
    for _ in range(20):
        truth = [rng.choices(tags, k=rng.randint(1, 8)) for _ in range(10)]
        guesses = [[rng.choice([tag, tag, rng.choice(tags)]) for tag in row] for row in truth]
        expected = {
            "f1": seqeval.f1_score(truth, guesses),
            "precision": seqeval.precision_score(truth, guesses),
            "recall": seqeval.recall_score(truth, guesses),
        }
        assert entity_metrics(truth, guesses) == pytest.approx(expected)
