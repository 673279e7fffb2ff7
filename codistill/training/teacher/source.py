"""Where a student's lessons come from. This is the only branch on where the teacher runs."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from codistill.training.feed import Meal
from codistill.training.layout import Layout
from codistill.training.plan import Plan
from codistill.training.teacher.choice import open_teacher
from codistill.training.teacher.lesson import Lesson
from codistill.training.teacher.pipeline import receive
from codistill.training.teacher.stage import Stage
from codistill.training.teacher.tutor import Tutor

Lessons = Callable[[Meal], Iterable[Lesson]]
Decoder = tuple[Tensor, Tensor | None]


def engage(plan: Plan, layout: Layout, student_width: int) -> tuple[Tutor | None, Lessons]:
    teacher = plan.teacher
    if teacher is None:
        return None, lambda meal: ()
    decoder, lessons = _source(plan, layout)
    widths = (teacher.config.hidden_size, student_width) if plan.options.hidden_weight else None
    return Tutor(decoder, layout, teacher.precision, widths), lessons


def _source(plan: Plan, layout: Layout) -> tuple[Decoder | None, Lessons]:
    teacher, device = plan.teacher, layout.device
    assert teacher is not None

    def placed(weight: Tensor, bias: Tensor | None = None) -> Decoder:
        weight, *rest = (
            layout.tables.place(t.data).to(device) for t in (weight, bias) if t is not None
        )
        return weight, next(iter(rest), None)

    if teacher.cache and teacher.cache.top_k:
        return None, lambda meal: meal.lessons
    if teacher.cache:
        arrays = teacher.cache.read_decoder()
        return placed(**{k: torch.from_numpy(v) for k, v in arrays.items()}), lambda m: m.lessons
    model = open_teacher(teacher.origin, plan.options).model()
    if plan.options.teacher_ranks:
        return placed(*model.decoder), lambda meal: receive(teacher, meal.batches, device)
    stage = Stage(model, teacher.precision)
    return layout.place(model).decoder, lambda meal: map(stage.teach, meal.batches)
