"""Options that reproduce older trainers. A dialect sets them, so users seldom do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from codistill.checkpoint.config import PHASE2
from codistill.options.fields import Condition, free, option

UNUSED = ("max_predictions_per_seq", "bert_model", "local_rank")


@dataclass(frozen=True, kw_only=True)
class LegacyConfig:
    """For older scripts, whose other flags the guide to migrating lists"""

    dialect: Literal["codistill", "pfnet", "nvidia", "mlperf"] = free(
        "the trainer whose meanings the flags have, which is inferred from them", "codistill"
    )
    restart_bias_correction: bool = option(
        "count updates from zero again in phase 2",
        False,
        when=PHASE2,
    )
    init_moments: bool = free(
        "take an older --init_checkpoint's moments too",
        False,
        when=Condition(lambda o: o.init_checkpoint, "with --init_checkpoint"),
    )
    eval_iter_samples: int = free("a team's rows between evaluations; -1 is off", -1)
    eval_iter_start_samples: int = free(
        "a team's rows before the first of those",
        0,
        least=0,
        when=Condition(lambda o: o.eval_iter_samples > 0, "with --eval_iter_samples"),
    )
    checkpoint_prefix: str | None = free("resume only from MLPerf's files with this prefix", None)
    mlperf_log: bool = free("print MLPerf's log lines", False)
    json_summary: Path | None = free("also write the first team's rows here, as DLLogger", None)
    max_predictions_per_seq: int | None = free("unused, since the shards decide it", None)
    bert_model: str | None = free("unused, since --config_file decides the model", None)
    local_rank: int | None = free("unused, since the launcher's environment decides it", None)

    def evaluation_due(self, samples: int, batch_size: int) -> bool:
        """Whether the last step has passed one of MLPerf's marks for an evaluation."""
        every, past = self.eval_iter_samples, samples - self.eval_iter_start_samples
        return every > 0 and past >= 0 and past % every < batch_size
