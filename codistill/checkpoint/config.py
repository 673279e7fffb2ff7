"""The options that say where a run starts, and what it saves."""

from dataclasses import dataclass
from pathlib import Path

from codistill.options.fields import Condition, free, option
from codistill.storage.copies import working_folder
from codistill.storage.urls import URL, Location

_DATA_OPTIONS = {"text", "input_weights", "max_seq_length", "masked_lm_prob"}

_NEW_MODEL = Condition(
    lambda o: not (o.init_checkpoint or o.init_teacher_layers), "to a model that starts untrained"
)
PHASE2 = Condition(lambda o: o.phase2, "with --phase2")
_SAVES = Condition(lambda o: not o.skip_checkpoint, "without --skip_checkpoint")


@dataclass(frozen=True, kw_only=True)
class InitConfig:
    """Model"""

    config_file: Path | None = free(
        "the model's JSON or a preset's name; several make a family, or are one for each team",
        None,
        common=True,
        joins=True,
    )
    init_checkpoint: str | None = option(
        "start from this run, Hugging Face model or older checkpoint, or its URL", None, common=True
    )
    local_init: bool = option(
        "start a new model's attention heads on a token's neighbours", True, when=_NEW_MODEL
    )
    new_head: bool = free("train a masked-LM head on a model that has none, or has a task's", False)
    disable_weight_tying: bool = free("give the decoder its own weights", False)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Snapshots and phases"""

    output: Location = free(
        "the run's folder, which every node must see, or its URL", flag="output_dir", common=True
    )
    every: int = free(
        "the steps between snapshots (default: 100, or on a GPU about a minute's)",
        100,
        least=1,
        flag="num_steps_per_checkpoint",
        common=True,
        kept=True,
        when=_SAVES,
    )
    keep: int = free(
        "how many snapshots to keep, beside the best",
        3,
        least=1,
        flag="keep_n_most_recent_checkpoints",
        kept=True,
        when=_SAVES,
    )
    first_checkpoint_step: int = free(
        "take no periodic snapshot before this step", 0, least=0, when=_SAVES
    )
    skip_checkpoint: bool = free("save nothing, as for a timing run", False)
    steps_this_run: int = free("save and stop at this step of the phase", -1, least=-1)
    resume_from_checkpoint: bool = free("always on, since the same command resumes a run", False)
    resume_step: int = free("go back to this step's snapshot; -1 is the newest", -1, least=-1)
    resume_from: Location | None = free("begin from a snapshot of this other run", None)
    resume_teams: str | None = free("the saved team that each team takes, such as 0,0", None)
    allow_changes: str = free("the options that may differ from the snapshot's, or all", "")
    phase2: bool = free("go on from phase 1 with new data and a new schedule", False)
    phase1_end_step: int | None = free(
        "the step that phase 1 must have reached",
        None,
        least=1,
        when=PHASE2,
    )

    @property
    def url(self) -> URL | None:
        return self.output if isinstance(self.output, URL) else None

    @property
    def output_dir(self) -> Path:
        """Where the job writes. For a URL, that is a working folder that is uploaded to it."""
        return working_folder(self.output) if isinstance(self.output, URL) else self.output

    @property
    def phase(self) -> int:
        return 2 if self.phase2 else 1

    @property
    def allowed_changes(self) -> set[str]:
        names = {name.strip(" -") for name in self.allow_changes.split(",")} - {""}
        names = {{"input_file": "data", "config_file": "model"}.get(name, name) for name in names}
        names |= {"max_steps"} if names & {"epochs", "max_tokens"} else set()
        names |= {"data"} if names & _DATA_OPTIONS else set()
        names |= {"teacher"} if "teacher_cache" in names else set()
        return names | ({"models"} if "model" in names else set())
