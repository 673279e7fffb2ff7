"""Which teacher a job has, and whether it suits the data and the options."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from codistill.bert.base import Bert
from codistill.bert.config import BertConfig, parse_config
from codistill.bert.older.names import MOST_PADDING
from codistill.data.rows import Rows
from codistill.data.vocabulary import Vocabulary, find_vocabulary
from codistill.errors import InputError
from codistill.training.options import TrainOptions
from codistill.training.precision import choose_precision
from codistill.training.saved import Given, SavedModel, check_same_vocabulary, open_model
from codistill.training.teacher.cache import Cache
from codistill.training.teacher.stage import fingerprint


@dataclass(frozen=True)
class Teacher:
    """Everything about it but its weights."""

    origin: str
    config: BertConfig
    heads: tuple[str, ...]
    vocabulary: Vocabulary | None
    fingerprint: str
    precision: str
    cache: Cache | None = None

    @classmethod
    def of(cls, saved: SavedModel, model: Bert, precision: str) -> Self:
        about = saved.origin, saved.config, model.heads, saved.vocabulary
        return cls(*about, fingerprint(model), precision)

    @classmethod
    def choose(cls, options: TrainOptions, device: torch.device) -> Self:
        teacher, wanted = None, options.teacher_precision or options.precision
        if options.teacher:
            saved = open_teacher(options.teacher, options)
            precision = choose_precision(wanted, device, saved.config.hidden_size)
            teacher = cls.of(saved, saved.model(), precision)
            if options.teacher_ranks > saved.config.num_hidden_layers:
                raise InputError(
                    f"--teacher_ranks {options.teacher_ranks} is more than the teacher's "
                    f"{saved.config.num_hidden_layers} layers"
                )
        if options.teacher_cache is None:
            assert teacher is not None
            return teacher

        cache = Cache.open(options.teacher_cache)
        _check_cache(cache, options)
        if teacher is None:
            config = parse_config(cache.config, str(cache.folder))
            precision = choose_precision(wanted, device, config.hidden_size)
            about = cache.origin, config, tuple(cache.heads), find_vocabulary(cache.folder)
            teacher = cls(*about, cache.fingerprint, precision)
        if teacher.fingerprint != cache.fingerprint:
            raise InputError(
                f"{cache.folder} was made by another teacher ({cache.origin} as it was then) "
                f"than --teacher {options.teacher}"
            )
        return dataclasses.replace(teacher, cache=cache)

    @property
    def setting(self) -> str:
        """What a resumed run must keep. Where the teacher runs is not part of it."""
        top_k = self.cache and self.cache.top_k
        return self.fingerprint + (f", top {top_k}" if top_k else "")

    def check_vocabulary(self, of_shards: Vocabulary | None, source: str) -> None:
        check_same_vocabulary(of_shards, source, self.vocabulary, f"the teacher {self.origin}")
        if of_shards and not 0 <= self.config.vocab_size - len(of_shards) <= MOST_PADDING:
            raise InputError(
                f"the data in {source} has a vocabulary of {len(of_shards)} tokens, but the "
                f"teacher {self.origin} has {self.config.vocab_size}; prepare it with the "
                "teacher's vocab.txt as --vocab_file"
            )

    def check_rows(self, rows: Rows, source: str) -> None:
        """Shards with no vocabulary beside them still give away their [CLS]."""
        first, *others = set(rows.input_ids[:, 0].tolist())
        if self.vocabulary and not others and first != (ours := self.vocabulary.ids["[CLS]"]):
            raise InputError(
                f"the data in {source} has another vocabulary than the teacher {self.origin}: "
                f"its rows start with token {first}, and the teacher's [CLS] is {ours}"
            )


def open_teacher(source: str, options: TrainOptions) -> SavedModel:
    given = Given(options.teacher_config_file, options.read_vocabulary(), "--teacher_config_file")
    return open_model(source, given=given)


def _check_cache(cache: Cache, options: TrainOptions) -> None:
    if options.dynamic_masking:
        raise InputError(
            f"{cache.folder} was made for the shards' stored masks, which --dynamic_masking "
            "replaces; pass --no_dynamic_masking, or run the teacher in place of its cache"
        )
    divergence = options.teacher_divergence
    for asked, what in (
        (options.hidden_weight, "--hidden_weight"),
        (divergence.reverse, "kl_divergence as the --teacher_loss"),
        (
            divergence.temperature != cache.temperature,
            f"a --teacher_temperature of {divergence.temperature:g}",
        ),
    ):
        if cache.top_k and asked:
            raise InputError(
                f"{cache.folder} holds the top {cache.top_k} tokens at temperature "
                f"{cache.temperature:g}, which cannot give {what}; cache hidden states instead"
            )
