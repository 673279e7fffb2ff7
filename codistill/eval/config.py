"""The options of evaluation during training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from codistill.options.fields import free


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """Evaluation"""

    eval_steps: int = free(
        "the steps between evaluations; 0 is at the end only (default: up to 20 times in a run)",
        0,
        least=0,
        common=True,
        kept=True,
    )
    eval_on_start: bool = free(
        "evaluate before the phase's first step too (default: on for --text or trained weights)",
        False,
        kept=True,
    )
    eval_dir: str | None = free("the held-out shards (default: those in --input_file)", None)
    num_eval_examples: int = free(
        "the most held-out rows to use from each source", 10_000, least=1, kept=True
    )
    eval_batch_size: int | None = free(
        "the rows in a batch (default: as in training)", None, least=1, most=1 << 20
    )
    target_mlm_accuracy: float = free("stop once an evaluation reaches this", 0.0, least=0, most=1)

    def reaches_target(self, row: Mapping[str, Any]) -> bool:
        return 0 < self.target_mlm_accuracy <= (row.get("eval_mlm_accuracy") or 0)
