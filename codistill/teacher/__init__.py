"""A frozen teacher, which runs beside the student, on ranks of its own, or ahead of time."""
