"""Make a smaller model that does what its teacher does. The same command again resumes.

The teacher may be a classifier, a tagger, a cross-encoder, a sentence-transformers model or a
masked LM. The student is the same kind of model, and is left in the run's `model` folder.

For example, from unlabelled text alone:

  codistill distill sentence-transformers/all-MiniLM-L12-v2 --num_layers 4 --text my_texts \\
      --output_dir runs/small

On a cluster, start it as `torchrun ... -m codistill distill`.
"""

from collections.abc import Sequence

from codistill.cli.settings import layered, with_ranks
from codistill.config.distill import DistillRunConfig as Config
from codistill.errors import InputError
from codistill.options.fields import build
from codistill.options.flags import read_flags
from codistill.options.layers import Layer, Origin, Settings, naming_origins
from codistill.students.config import StudentConfig

_DEFAULTS = {
    "optimizer": "adam",
    "beta1": 0.9,
    "beta2": 0.99,
    "weight_decay_rate": 0.0,
    "extra_masking": 0.0,
    "num_steps_per_checkpoint": 500,
}
_FOR_MASKED_LMS = {"max_seq_length": 128, "num_eval_examples": 128, "eval_on_start": True}


def run(argv: Sequence[str]) -> None:
    typed, notes = read_flags(Config, argv, "distill", __doc__), list[str]()
    settings = layered(Config, [], typed, _implied_layers, argv, notes.append)
    settings.drop_idle(notes.append)
    with naming_origins(settings.origins):
        config = with_ranks(build(Config, settings.values | {"origins": settings.origins}))
    from codistill.job.launch import launch

    launch(config, ["distill", *argv], notes)


def _implied_layers(chosen: Settings) -> list[Layer]:
    now = chosen.with_defaults()
    if not (now.text or now.train_file or now.input_file):
        raise InputError("give the --text to learn from (see codistill distill --help)")
    students = len(build(StudentConfig, chosen.values).shapes)
    from codistill.compat.loading import LegacyHints
    from codistill.spec.students import teacher_kind

    kind = teacher_kind(LegacyHints().open(now.teacher), now.teacher_kind)
    values = _DEFAULTS | {"teacher_kind": kind}
    if kind == "masked_lm":
        values |= _FOR_MASKED_LMS
    else:
        values["teacher_temperature"] = 2.0
    if students > 1:
        values |= {"online_distillation": "family", "num_teams": students}
        values |= {"distillation_weight": 0.0, "teacher_weight": 1.0}
    return [Layer(Origin("the default for distill"), values)]
