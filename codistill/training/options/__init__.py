"""The options of `codistill train`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from codistill.errors import InputError, did_you_mean
from codistill.flags import SEED_LIMITS, fields, option
from codistill.teams import ranks_per_team
from codistill.training.options.files import FileOptions, free
from codistill.training.options.older import UNUSED, OlderOptions
from codistill.training.options.teacher import TeacherOptions
from codistill.training.precision import PrecisionName


@dataclass(frozen=True, kw_only=True)
class TrainOptions(OlderOptions, TeacherOptions, FileOptions):
    max_steps: int = option("updates in this phase", 1000, least=1, section="optimisation")
    train_batch_size: int = option("sequences in one update of one team", 32, least=1, most=1 << 20)
    gradient_accumulation_steps: int = free(
        "micro-batches to cut that into", 1, least=1, most=1 << 20
    )
    optimizer: Literal["lamb", "adam", "bert_lamb", "bert_adam"] = option(
        "adam is AdamW; the last two are the original BERT trainers'", "lamb"
    )
    apex: bool = free("use apex's FusedLAMB or FusedAdam", False)
    learning_rate: float = option("the peak rate", 5e-5, least=0)
    warmup_proportion: float = option("share of the steps that warm up", 0.01, least=0, most=1)
    lr_decay_power: float | None = option(
        "(default: 0.5 for lamb, 1 for adam)", None, least=0, most=100
    )
    weight_decay_rate: float = option("biases and LayerNorm get none", 0.01, least=0)
    beta1: float = option("decay of the first moment", 0.9, least=0, below=1)
    beta2: float = option("decay of the second moment", 0.999, least=0, below=1)
    max_grad_norm: float = option("clip the global norm to this; 0 does not clip", 1.0, least=0)
    seed: int = free("rank 0's counts for all, and a snapshot's wins on resume", 42, **SEED_LIMITS)

    dynamic_masking: bool = option("draw fresh masks for every sample", False, section="data")
    whole_word_masking: bool = option("make those masks cover whole words", False)
    num_workers: int = free("loader processes for each rank", 1, least=0, most=256)

    disable_weight_tying: bool = free("give the decoder its own weights", False, section="model")
    checkpoint_activations: bool = free("recompute layers to save memory", False)
    tensor_parallel_size: int = free(
        "shard the vocabulary over so many ranks", 1, least=1, most=1 << 12
    )
    fsdp: bool = free("shard parameters and optimizer state over each team", False)
    precision: PrecisionName = option("auto is bf16 where that is faster, else fp32", "auto")
    loss_scale: float = option("a static scale for fp16; 0 is dynamic", 0.0, least=0)
    init_loss_scale: float = free("where the dynamic scale starts", 2.0**20, above=0)
    tf32: bool = free("let a GPU use TF32 for fp32 products", False)
    compile: bool = free("fuse each layer's small operations with torch.compile", False)
    deterministic: bool = free("on a GPU, use only kernels that repeat their results", False)

    log_freq: int = free("steps between training rows", 50, least=1, section="reporting")
    eval_steps: int = free("steps between evaluations; 0 is at the end only", 0, least=0)
    eval_dir: str | None = free("held-out shards (default: those in --input_file)", None)
    num_eval_examples: int = free("held-out rows to use, at most", 10_000, least=1)
    eval_batch_size: int | None = free(
        "(default: the training micro-batch)", None, least=1, most=1 << 20
    )
    target_mlm_accuracy: float = free("stop once an evaluation reaches this", 0.0, least=0, most=1)
    tensorboard: bool = free("also write events to OUTPUT_DIR/tensorboard", False)
    disable_progress_bar: bool = free("print plain lines on a terminal too", False)

    num_steps_per_checkpoint: int = free(
        "steps between snapshots", 100, least=1, section="snapshots and phases"
    )
    keep_n_most_recent_checkpoints: int = free("and the last of each phase", 3, least=1)
    skip_checkpoint: bool = free("save nothing, as for a timing run", False)
    steps_this_run: int = free("save and stop at this step of the phase", -1, least=-1)
    resume_from_checkpoint: bool = free("always on: the same command continues a run", False)
    resume_step: int = free("go back to this step's snapshot; -1 is the newest", -1, least=-1)
    resume_from: Path | None = free("begin from a snapshot of this other run", None)
    resume_teams: str | None = free("the saved team that each team takes, such as 0,0", None)
    allow_changes: str = free("options that may differ from the snapshot's, or all", "")
    phase2: bool = free("go on from phase 1 with new data and a new schedule", False)
    phase1_end_step: int | None = free("(default: where phase 1 finished)", None, least=1)

    num_ranks: int | None = free(
        "without torchrun, the processes to start (default: the fewest that will do)",
        None,
        least=1,
        most=1 << 20,
        section="the job",
    )
    timeout: float = free(
        "seconds that a rank may wait for any one thing", 900.0, above=0, most=10**9
    )
    max_skipped_steps: int = free("stop after so many non-finite steps in a row", 30, least=1)
    dry_run: bool = free("print what the job would do, and stop", False)

    def __post_init__(self) -> None:
        self.check_teams()
        self.check_teacher()
        if self.init_checkpoint and self.init_teacher_layers:
            raise InputError("give either --init_checkpoint or --init_teacher_layers")
        if self.apex and (self.fsdp or self.tensor_parallel_size > 1):
            raise InputError(
                "--apex takes norms on each rank alone, which is wrong under --fsdp or "
                "--tensor_parallel_size; leave it out to use the built-in optimizers"
            )
        if self.apex and self.optimizer.startswith("bert_"):
            raise InputError(f"apex has no {self.optimizer}; leave --apex out")
        if self.whole_word_masking and not self.dynamic_masking:
            raise InputError("--whole_word_masking needs --dynamic_masking; or give it to prepare")
        if self.loss_scale and self.precision != "fp16":
            raise InputError("--loss_scale applies only with --precision fp16")
        if self.compile and self.deterministic:
            raise InputError(
                "--compile picks kernels by timing them and by the first batch, so it cannot be "
                "--deterministic; leave one out"
            )
        known = {*fields(self), "model", "models", "data", "all"}
        for name in sorted(self.allowed_changes - known):
            raise InputError(f"--allow_changes: unknown option {name}{did_you_mean(name, known)}")

    @property
    def fewest_ranks(self) -> int:
        return len(self.job_teams) * self.tensor_parallel_size + self.teacher_ranks

    def team_size(self, world_size: int) -> int:
        students = world_size - self.teacher_ranks
        try:
            return ranks_per_team(students, len(self.job_teams), self.tensor_parallel_size)
        except InputError as error:
            aside = f"besides --teacher_ranks {self.teacher_ranks}, " * bool(self.teacher_ranks)
            raise InputError(f"{aside}{error}") from None

    @property
    def phase(self) -> int:
        return 2 if self.phase2 else 1

    @property
    def allowed_changes(self) -> set[str]:
        names = {name.strip(" -") for name in self.allow_changes.split(",")} - {""}
        names = {{"input_file": "data", "config_file": "model"}.get(name, name) for name in names}
        names |= {"teacher"} if "teacher_cache" in names else set()
        return names | ({"models"} if "model" in names else set())

    def reaches_target(self, row: Mapping[str, Any]) -> bool:
        return 0 < self.target_mlm_accuracy <= (row.get("eval_mlm_accuracy") or 0)

    def as_json(self) -> dict[str, Any]:
        resolved = {"num_teams": self.team_count, "distillation_loss": self.exchange.loss_name}
        values = dataclasses.asdict(self) | resolved
        used = (item for item in values.items() if item[0] not in UNUSED)
        return {name: str(value) if isinstance(value, Path) else value for name, value in used}

    def settings(self) -> dict[str, Any]:
        """The options that decide what is learnt."""
        return {k: v for k, v in self.as_json().items() if "free" not in fields(self)[k].metadata}
