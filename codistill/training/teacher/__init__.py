"""A frozen teacher, which runs beside the student, on ranks of its own, or ahead of time.

Wherever it runs it gives the same `Lesson`, from which the student rebuilds its logits.
"""
