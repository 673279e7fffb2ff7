"""The head that fine-tuning has put on a saved model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from codistill.errors import abridged

_LAYERS = ("classifier", "pre_classifier", "qa_outputs", "sequence_summary", "logits_proj")
_KINDS = {
    "ForSequenceClassification": "a classifier",
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "a question-answering model",
    "ForMultipleChoice": "a multiple-choice model",
}


@dataclass(frozen=True)
class TaskHead:
    names: list[str]
    """Those of its weights."""
    purpose: str | None
    """How the name of its class ends, if that is one of transformers' own."""
    labels: list[str]
    """For a classifier, in the order of its outputs."""

    @classmethod
    def find(cls, weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> Self | None:
        names = [name for name in weights if name.partition(".")[0] in _LAYERS]
        if not names:
            return None
        purpose = next((end for end in _KINDS if end in str(config.get("architectures"))), None)
        if not (purpose and purpose.endswith("Classification")):
            return cls(names, purpose, [])
        named = config.get("id2label") or {}
        count = len(named) or config.get("num_labels", 2)  # As in transformers.
        return cls(names, purpose, [str(named.get(str(n), f"LABEL_{n}")) for n in range(count)])

    def __str__(self) -> str:
        if len(self.labels) == 1:
            return "a model that gives one score"
        kind = _KINDS[self.purpose] if self.purpose else "a model with a head for a task"
        return f"{kind} for the labels {abridged(self.labels)}" if self.labels else kind
