"""What `codistill distill` chooses for its students: their shapes, and how long they train."""

import math
import re
from collections.abc import Sequence

import torch

from codistill.checkpoint.loading import SavedModel
from codistill.config.distill import DistillRunConfig
from codistill.errors import InputError
from codistill.models.build import parameter_count
from codistill.models.families import BertConfig
from codistill.optim.precision import choose_precision
from codistill.spec.data import TrainingData
from codistill.students.config import TeacherKind
from codistill.teacher.spec import TeacherSpec

_TOKENS_IN_A_STEP = {"cpu": 512, "gpu": 4096}
_FLOPS = {"cpu": 2.5e14, "gpu": 5e16}
"""For each rank. That takes two cores about 40 minutes in fp32. In bf16 they do twice as much."""
_MOST_EPOCHS = 8
_RATE, _HIGHEST_RATE = 2e-4, 2e-3


def teacher_kind(teacher: SavedModel, given: TeacherKind | None) -> TeacherKind:
    """The one that is `given`, if the teacher can be that."""
    values = teacher.source_files.config
    unknown = re.search(r"\w+(Classification|Answering|Choice)", str(values.get("architectures")))
    if values.get("is_encoder_decoder") or (unknown and not teacher.task_head):
        what = unknown[0] if unknown else "model with a decoder"
        raise InputError(f"{teacher.origin} is a {what}, which distill does not support")
    possible = ["classifier", "cross_encoder"] if teacher.task_head else ["embedder"]
    possible += [] if teacher.task_head or "mlm" in teacher.lacking_heads else ["masked_lm"]
    if given and given not in possible:
        raise InputError(f"--teacher_kind must be {' or '.join(possible)} for {teacher.origin}")
    return given or _likeliest_kind(teacher)


def _likeliest_kind(teacher: SavedModel) -> TeacherKind:
    source = teacher.source_files
    if teacher.task_head is None:
        embeds = source.json("modules.json") or "mlm" in teacher.lacking_heads
        return "embedder" if embeds else "masked_lm"
    shape, labels = teacher.own_task(), " ".join(teacher.task_head.labels).lower()
    ranks = shape.kind == "odds" and shape.outputs == 1
    marked = source.config.keys() & {
        "sentence_transformers",
        "sbert_ce_default_activation_function",
    }
    return "cross_encoder" if ranks or marked or "entail" in labels else "classifier"


def with_student_schedule(
    config: DistillRunConfig,
    teacher: TeacherSpec,
    students: Sequence[BertConfig],
    data: TrainingData,
    dp_size: int,
    device: torch.device,
) -> DistillRunConfig:
    """A student gains from every further token, so the length is what a device can afford."""
    place, unit = "cpu" if device.type == "cpu" else "gpu", config.data.gradient_accumulation_steps
    tokens = _TOKENS_IN_A_STEP[place] * (1 if config.has_task else 4)  # Few are masked.
    batch = unit * dp_size * math.ceil(tokens / data.tokens_per_sample / unit)
    config = config.implying("the length of the rows", train_batch_size=batch)
    config = config.implying("the default for distill", learning_rate=_rate(students))
    if config.schedule.epochs or config.schedule.max_tokens:
        return config
    flops = _FLOPS[place] * dp_size * len(students)
    if place == "cpu" and choose_precision("auto", device, students[0].hidden_size) == "bf16":
        flops *= 2
    per_token = 2 * _products(teacher.config) + 6 * sum(map(_products, students))
    epochs = flops / per_token / data.tokens_per_sample / data.size
    steps = min(epochs, _MOST_EPOCHS) * data.size / config.data.train_batch_size
    return config.implying("the text, the models and the device", max_steps=math.ceil(steps))


def _rate(students: Sequence[BertConfig]) -> float:
    """A few logits are a noisy signal, which took no higher a rate at width 384 than at 768."""
    widest, task = max(each.hidden_size for each in students), students[0].task
    usual_width = 384 if task and task.kind != "embedding" else 768
    return float(f"{min(_HIGHEST_RATE, _RATE * max(1, usual_width / widest) ** 1.3):.2g}")


def _products(model: BertConfig) -> float:
    """The weights that each token is multiplied by. About a sixth of the tokens are masked."""
    table = model.vocab_size * model.hidden_size
    return max(1, parameter_count(model) - table) + (0 if model.task else table / 6)
