"""Which teacher a job has, and whether it suits the data."""

from dataclasses import dataclass
from typing import Self

from codistill.data.rows import Rows
from codistill.data.tokenizer.finding import find_vocabulary
from codistill.data.tokenizer.vocabulary import Vocabulary, check_same_vocabulary
from codistill.errors import InputError
from codistill.models.config import MOST_PADDING, BertConfig, check_tokenizer, parse_config
from codistill.teacher.cache import Cache


@dataclass(frozen=True)
class TeacherSpec:
    """Everything about it but its weights."""

    origin: str
    config: BertConfig
    heads: tuple[str, ...]
    vocabulary: Vocabulary | None
    fingerprint: str
    cache: Cache | None = None
    precision: str = "fp32"
    team: int | None = None
    """Which team of the snapshot `origin`, if that is one."""
    description: str = ""
    task_head: str | None = None
    """In words, any head that a student would neither learn from nor inherit."""
    hidden_weight: float = 0.0
    """The factor on the error in its hidden states."""

    @classmethod
    def of_cache(cls, cache: Cache) -> Self:
        config, vocabulary = (
            parse_config(cache.config, str(cache.folder)),
            find_vocabulary(cache.folder),
        )
        return cls(cache.origin, config, tuple(cache.heads), vocabulary, cache.fingerprint, cache)

    @property
    def gives_states(self) -> bool:
        """Whether it gives the encoder's last states, at all tokens."""
        return bool(self.hidden_weight) and "mlm" not in self.heads

    @property
    def setting(self) -> str:
        """What a resumed run must keep. Where the teacher runs is not part of it."""
        top_k = self.cache and self.cache.top_k
        return self.fingerprint + (f", top {top_k}" if top_k else "")

    @property
    def classes(self) -> int:
        """The vocab_size that suits a student: its own, unless far more than it has tokens."""
        tokens = len(self.vocabulary) if self.vocabulary else self.config.vocab_size
        return tokens if self.config.vocab_size - tokens > MOST_PADDING else self.config.vocab_size

    def check_vocabulary(self, of_shards: Vocabulary | None, source: str) -> None:
        check_same_vocabulary(of_shards, source, self.vocabulary, f"the teacher {self.origin}")
        if used := of_shards or self.vocabulary:
            check_tokenizer(used, self.config, f"the teacher {self.origin}")
        if of_shards and self.classes - len(of_shards) > MOST_PADDING:
            raise InputError(
                f"the data in {source} has a vocabulary of {len(of_shards)} tokens, but the "
                f"teacher {self.origin} has {self.config.vocab_size}; prepare it with the "
                "teacher's --tokenizer"
            )

    def check_rows(self, rows: Rows, source: str) -> None:
        """Shards with no vocabulary beside them still give away the token that starts a row."""
        first, *others = set(rows.input_ids[:, 0].tolist())
        vocabulary = self.vocabulary
        if vocabulary and not others and first != (ours := vocabulary.special_ids["cls"]):
            raise InputError(
                f"the data in {source} has another vocabulary than the teacher {self.origin}: "
                f"its rows start with token {first}, and the teacher's "
                f"{vocabulary.tokens[ours]} is {ours}"
            )
