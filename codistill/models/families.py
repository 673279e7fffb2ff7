"""The families that run without padding. Fields carry the names and defaults of their JSON."""

import dataclasses
import reprlib
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self

from codistill.errors import InputError
from codistill.ops.reference import ACTIVATIONS

HUGE = 1e38
# Far above any BERT in use. Past them a slip would exhaust the memory before it gave an error.
_LARGEST = {
    "vocab_size": 1 << 22,
    "hidden_size": 1 << 15,
    "num_hidden_layers": 1 << 10,
    "intermediate_size": 1 << 18,
    "max_position_embeddings": 1 << 20,
    "type_vocab_size": 1 << 7,
}


class Dense(NamedTuple):
    """A sentence-transformers module of that name."""

    folder: str
    outputs: int
    bias: bool = True
    activation: str = "Identity"
    """Its class in `torch.nn`."""


class TaskShape(NamedTuple):
    """What a model gives in place of masked tokens."""

    kind: Literal["classes", "tags", "scores", "odds", "embedding"]
    """Each output of `odds` is the log-odds of a yes, as a cross-encoder's is."""
    outputs: int
    pooling: tuple[str, ...] = ("cls",)
    dense: tuple[Dense, ...] = ()
    normalize: bool = False

    @property
    def reads_all_tokens(self) -> bool:
        return self.kind == "tags" or self.pooling != ("cls",)

    @property
    def purpose(self) -> str:
        """How the name of transformers' class for it ends."""
        if self.kind == "embedding":
            return "Model"
        return f"For{'Token' if self.kind == 'tags' else 'Sequence'}Classification"

    @classmethod
    def parse(cls, stored: list[Any]) -> "TaskShape":
        kind, outputs, pooling, dense, normalize = stored
        return cls(kind, outputs, tuple(pooling), tuple(Dense(*each) for each in dense), normalize)


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    """What all encoders have in common."""

    model_type: ClassVar[str]
    unpadded: ClassVar[bool] = True
    """Whether it runs on our own layers, and not through transformers."""
    spelling: ClassVar[dict[str, str]] = {}
    """The JSON's key for each field that it calls something else."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    task: TaskShape | None = None
    """With this, the model has that head and none for pretraining. No config file sets it."""

    def __post_init__(self) -> None:
        for key, each in self.json_fields().items():
            check_value(each.name, getattr(self, each.name), each.type, key)
        if self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"hidden_size {self.hidden_size} does not divide among "
                f"{self.num_attention_heads} num_attention_heads"
            )

    @classmethod
    def json_fields(cls) -> dict[str, dataclasses.Field]:
        """The fields that a config file may set, by their keys there."""
        own = (each for each in dataclasses.fields(cls) if each.init and each.name != "task")
        return {cls.spelling.get(each.name, each.name): each for each in own}

    def window(self, layer: int) -> int | None:
        """How far to each side a token sees in this layer, or None for its whole sequence."""
        return None

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def architecture(self) -> str:
        """The transformers class that holds the same weights."""
        raise NotImplementedError

    def class_for(self, purpose: str) -> str:
        """The family's class whose name ends so, as with "Model" or "ForTokenClassification"."""
        return self.architecture.rpartition("For")[0] + purpose

    @property
    def first_position(self) -> int:
        """The row of the position table that a sequence's first token takes."""
        return 0

    @property
    def token_types(self) -> int | None:
        """How many segments it tells apart. None means that it ignores segment ids."""
        count = getattr(self, "type_vocab_size", 0)
        return count if count > 1 else None

    @property
    def max_length(self) -> int:
        """The most tokens in a row."""
        return self.max_position_embeddings - self.first_position

    def without_next_sentence(self) -> Self:
        """The same model for data that has no pair labels."""
        return self

    def to_json(self) -> dict[str, Any]:
        kind = {"model_type": self.model_type, "architectures": [self.architecture]}
        return kind | {key: getattr(self, each.name) for key, each in self.json_fields().items()}


@dataclass(frozen=True, kw_only=True)
class ClassicConfig(BertConfig):
    model_type = "bert"
    head_activation: ClassVar[str | None] = None
    """The masked-LM head's, where it is not `hidden_act`."""
    drops_attention_output: ClassVar[bool] = True

    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    next_sentence_head: bool = True

    @property
    def architecture(self) -> str:
        return "BertForPreTraining" if self.next_sentence_head else "BertForMaskedLM"

    def without_next_sentence(self) -> Self:
        return (
            dataclasses.replace(self, next_sentence_head=False) if self.next_sentence_head else self
        )

    def to_json(self) -> dict[str, Any]:
        values = super().to_json()
        if self.next_sentence_head:  # Snapshots and teacher caches know BERT without this key.
            del values["next_sentence_head"]
        return values


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(ClassicConfig):
    model_type = "roberta"
    architecture = "RobertaForMaskedLM"
    head_activation = "gelu"

    vocab_size: int = 50265
    pad_token_id: int = 1
    next_sentence_head: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length < 1:
            raise InputError(
                f"positions start after pad_token_id {self.pad_token_id}, so "
                f"max_position_embeddings {self.max_position_embeddings} leaves none"
            )

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


@dataclass(frozen=True, kw_only=True)
class XlmRobertaConfig(RobertaConfig):
    model_type = "xlm-roberta"
    architecture = "XLMRobertaForMaskedLM"

    vocab_size: int = 30522


@dataclass(frozen=True, kw_only=True)
class CamembertConfig(XlmRobertaConfig):
    model_type = "camembert"
    architecture = "CamembertForMaskedLM"


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(ClassicConfig):
    model_type = "distilbert"
    architecture = "DistilBertForMaskedLM"
    drops_attention_output = False
    spelling: ClassVar[dict[str, str]] = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }

    num_hidden_layers: int = 6
    type_vocab_size: int = field(default=0, init=False)
    layer_norm_eps: float = field(default=1e-12, init=False)
    next_sentence_head: bool = field(default=False, init=False)


@dataclass(frozen=True, kw_only=True)
class ModernConfig(BertConfig):
    model_type = "modernbert"
    architecture = "ModernBertForMaskedLM"

    vocab_size: int = 50368
    num_hidden_layers: int = 22
    intermediate_size: int = 1152
    max_position_embeddings: int = 8192
    initializer_cutoff_factor: float = 2.0
    hidden_activation: str = "gelu"
    classifier_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    mlp_dropout: float = 0.0
    global_attn_every_n_layers: int = 3
    local_attention: int = 128
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0

    def window(self, layer: int) -> int | None:
        return self.local_attention // 2 if layer % self.global_attn_every_n_layers else None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_size % 2:
            raise InputError(
                f"rotary positions need an even hidden_size / num_attention_heads, "
                f"not {self.head_size}"
            )


FAMILIES = {
    kind.model_type: kind
    for kind in (
        ClassicConfig,
        RobertaConfig,
        XlmRobertaConfig,
        CamembertConfig,
        DistilBertConfig,
        ModernConfig,
    )
}


def check_value(name: str, value: Any, kind: Any, key: str) -> None:
    """`key` is what the file calls the field `name`."""
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is bool:
        valid, wanted = isinstance(value, bool), "true or false"
    elif kind is str:
        valid, wanted = value in list(ACTIVATIONS), f"one of {', '.join(ACTIVATIONS)}"
    elif name.endswith("token_id"):
        valid, wanted = number and isinstance(value, int) and value >= 0, "a token's id"
    elif kind is int:
        valid, wanted = number and isinstance(value, int) and value > 0, "a positive whole number"
    elif "dropout" in name:
        valid, wanted = number and 0 <= value < 1, "at least 0 and less than 1"
    else:
        valid, wanted = number and 0 < value < HUGE, "a positive number"
    if valid and kind is int:
        most = _LARGEST.get(name, 1 << 20)
        valid, wanted = value <= most, f"at most {most:,}"
    if not valid:
        raise InputError(f"{key} must be {wanted}, not {reprlib.repr(value)}")
