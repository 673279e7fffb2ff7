"""The options that say which students to make of a teacher."""

from dataclasses import dataclass
from typing import Literal

from codistill.errors import InputError
from codistill.options.fields import option

TeacherKind = Literal["masked_lm", "classifier", "cross_encoder", "embedder"]


@dataclass(frozen=True, kw_only=True)
class StudentConfig:
    """Students"""

    num_layers: tuple[int, ...] = option("the layers of each student", least=1, most=1 << 10)
    hidden_size: tuple[int, ...] = option(
        "the width of all the students, or of each (default: the teacher's)", (), least=1
    )
    teacher_kind: TeacherKind | None = option(
        "what the teacher is; a cross-encoder reads pairs (default: inferred)", None
    )

    def __post_init__(self) -> None:
        counts = len(self.num_layers), len(self.hidden_size)
        if min(counts) > 1 and counts[0] != counts[1]:
            raise InputError("give one --hidden_size, or one for each of --num_layers")
        if len(set(self.shapes)) < len(self.shapes):
            raise InputError("--num_layers and --hidden_size name one student twice")

    @property
    def shapes(self) -> list[tuple[int, int | None]]:
        """Each student's layers, and its width if that is given."""
        widths = self.hidden_size or (None,)
        count = max(len(self.num_layers), len(widths))
        return [
            (self.num_layers[n % len(self.num_layers)], widths[n % len(widths)])
            for n in range(count)
        ]
