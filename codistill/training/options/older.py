"""Options that reproduce older trainers. A dialect sets them, so users seldom do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from codistill.flags import option
from codistill.training.options.files import free

UNUSED = ("max_seq_length", "max_predictions_per_seq", "bert_model", "local_rank")
_FROM_SHARDS = "unused: the shards decide it"


@dataclass(frozen=True, kw_only=True)
class OlderOptions:
    dialect: Literal["codistill", "pfnet", "nvidia", "mlperf"] = free(
        "whose meanings the flags have; inferred from them",
        "codistill",
        section="for older scripts (docs/migrating.md lists the other flags that are accepted)",
    )
    warmup_steps: float = option("in place of --warmup_proportion", 0.0, least=0)
    start_warmup_step: float = option("the step at which warm-up is at zero", 0.0)
    lr_decay_steps: int | None = option("where the rate would reach zero", None, least=1)
    lr_step_offset: int = option("the first update's place on the curve", 0, least=0)
    restart_bias_correction: bool = option("count updates from zero again in phase 2", False)
    init_moments: bool = free("take an older --init_checkpoint's moments too", False)
    eval_iter_samples: int = free("a team's rows between evaluations; -1 is off", -1)
    eval_iter_start_samples: int = free("and before the first of those", 0, least=0)
    first_checkpoint_step: int = free("take no periodic snapshot before this step", 0, least=0)
    checkpoint_prefix: str | None = free("resume only MLPerf files that start so", None)
    mlperf_log: bool = free("print MLPerf's log lines", False)
    json_summary: Path | None = free("also write the first team's rows here, as DLLogger", None)
    max_seq_length: int | None = free(_FROM_SHARDS, None)
    max_predictions_per_seq: int | None = free(_FROM_SHARDS, None)
    bert_model: str | None = free("unused: --config_file decides the model", None)
    local_rank: int | None = free("unused: the launcher's environment decides it", None)
