"""Which options suit a job's models and its teacher, and what the user should know of them."""

import math
from collections.abc import Sequence

from codistill.config import TrainConfig
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.models.config import BertConfig, check_tokenizer
from codistill.models.fallback_config import FallbackConfig
from codistill.models.families import FAMILIES
from codistill.options.fields import changed
from codistill.spec.teacher import teacher_divergence
from codistill.teacher.spec import TeacherSpec

# What needs our own layers in a student, and in a teacher.
_NEED_STUDENT_LAYERS = ("fsdp", "tensor_parallel_size", "disable_weight_tying")
_NEED_TEACHER_LAYERS = ("teacher_ranks", "tensor_parallel_size")
_NEED_TEACHER_HEAD = ("teacher_weight", "teacher_temperature", "teacher_loss")


def unsupported(flag: str, model: BertConfig) -> InputError:
    return InputError(
        f"--{flag} does not work with {model.architecture}, which runs through transformers; "
        "leave the flag out"
    )


def check_support(
    config: TrainConfig,
    students: Sequence[BertConfig],
    teacher: TeacherSpec | None,
    vocabulary: Vocabulary | None,
    notes: list[str],
) -> None:
    # With a teacher's head, the hidden states are the decoder's inputs, which only we expose.
    decoder_inputs = ("hidden_weight",) if teacher and "mlm" in teacher.heads else ()
    needs: list[tuple[BertConfig, Sequence[str]]]
    needs = [(student, _NEED_STUDENT_LAYERS) for student in students]
    needs += [(teacher.config, _NEED_TEACHER_LAYERS)] if teacher and not teacher.cache else []
    found = []
    for model, flags in needs:
        if isinstance(model, FallbackConfig):
            for flag in sorted(changed(config).keys() & {*flags, *decoder_inputs}):
                raise unsupported(flag, model)
            found.append(
                f"{model.architecture} runs through transformers, on padded rows, which is slower "
                f"than the families that run without padding: {', '.join(FAMILIES)}"
            )
    _check_layers_divide(config, students, teacher)
    for student in students:
        if (
            isinstance(student, FallbackConfig)
            and config.runtime.checkpoint_activations
            and not student.network_class.supports_gradient_checkpointing
        ):
            raise unsupported("checkpoint_activations", student)
        if isinstance(student, FallbackConfig):
            found += config.no_effect(f"transformers builds {student.architecture}", "local_init")
        found += check_tokenizer(vocabulary, student, "the model") if vocabulary else []
    if teacher and "mlm" in teacher.heads:
        _check_classes(config, students[0].vocab_size, teacher, vocabulary)
    elif teacher and not teacher.heads:
        found += _headless_notes(config, teacher)
    notes += dict.fromkeys(found)


def _check_layers_divide(
    config: TrainConfig, students: Sequence[BertConfig], teacher: TeacherSpec | None
) -> None:
    shards, models = config.parallel.layer_shards, [("the model", each) for each in students]
    if teacher and not teacher.cache:
        models.append((f"the teacher {teacher.origin}", teacher.config))
    sizes = [
        (owner, model.spelling.get(name, name), getattr(model, name))
        for owner, model in (models if shards > 1 else ())
        for name in ("num_attention_heads", "intermediate_size")
    ]
    for owner, key, size in sizes:
        if size % shards:
            common = math.gcd(*(size for *_, size in sizes))
            fits = " or ".join(str(n) for n in range(2, common + 1) if common % n == 0)
            raise InputError(
                f"--tensor_parallel all cannot split {owner} over {shards} ranks: its {key} is "
                f"{size}, which does not divide by {shards}; use "
                + f"a --tensor_parallel_size of {fits}, or " * bool(fits)
                + "--tensor_parallel vocabulary"
            )


def _check_classes(
    config: TrainConfig, classes: int, teacher: TeacherSpec, vocabulary: Vocabulary | None
) -> None:
    """The two may differ in rows that no token has, if a vocabulary says which those are."""
    theirs = teacher.config.vocab_size
    if classes != theirs and vocabulary is None:
        cause = "no tokenizer tells which rows are spare"
    elif classes > theirs and teacher_divergence(config).reverse:
        cause = "reverse_kl is infinite where the teacher has no row"
    elif classes < teacher.classes and teacher.cache and teacher.cache.top_k:
        cause = f"the top tokens in {teacher.cache.folder} may be any of those"
    else:
        return
    raise InputError(
        f"the student's vocab_size is {classes} but the teacher's is {theirs}, and {cause}; "
        "leave vocab_size out of --config_file"
    )


def _headless_notes(config: TrainConfig, teacher: TeacherSpec) -> list[str]:
    return [
        f"{teacher.origin} has no masked-LM head, so it teaches through its last hidden states at "
        f"all tokens, with a --hidden_weight of {teacher.hidden_weight:g}",
        *config.no_effect("the teacher has no masked-LM head", *_NEED_TEACHER_HEAD),
    ]
