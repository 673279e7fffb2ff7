"""Model configs. Fields carry the names and defaults of the usual config JSON."""

import dataclasses
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from codistill.data.hdf5 import Limits
from codistill.models.activations import ACTIVATIONS
from codistill.utils.errors import InputError, did_you_mean, warn_once
from codistill.utils.files import read_json


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    """What the two encoders have in common."""

    model_type: ClassVar[str]

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check(field.name, getattr(self, field.name), field.type)
        if self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"hidden_size {self.hidden_size} does not divide among "
                f"{self.num_attention_heads} num_attention_heads"
            )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def architecture(self) -> str:
        """The transformers class that holds the same weights."""
        raise NotImplementedError

    @property
    def max_length(self) -> int:
        """The most tokens in a row."""
        return self.max_position_embeddings

    def without_next_sentence(self) -> Self:
        """The same model for data that has no pair labels."""
        return self

    def to_json(self) -> dict[str, Any]:
        kind = {"model_type": self.model_type, "architectures": [self.architecture]}
        return kind | dataclasses.asdict(self)


@dataclass(frozen=True, kw_only=True)
class ClassicConfig(BertConfig):
    model_type = "bert"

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
        return dataclasses.replace(self, next_sentence_head=False)

    def to_json(self) -> dict[str, Any]:
        values = super().to_json()
        if self.next_sentence_head:  # Snapshots and teacher caches know BERT without this key.
            del values["next_sentence_head"]
        return values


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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_size % 2:
            raise InputError(
                f"rotary positions need an even hidden_size / num_attention_heads, "
                f"not {self.head_size}"
            )


def limits_of(*configs: BertConfig) -> Limits:
    """What all of these models can take."""
    segments = [config.type_vocab_size for config in configs if hasattr(config, "type_vocab_size")]
    return Limits(
        min(config.vocab_size for config in configs),
        min(config.max_length for config in configs),
        min(segments, default=None),
    )


def read_config(path: Path, vocab_size: int | None = None) -> BertConfig:
    """Read a config file. `vocab_size` applies if the file gives none."""
    defaults = {"vocab_size": vocab_size} if vocab_size else {}
    config = parse_config(defaults | (values := read_json(path)), str(path))
    known = config.to_json().keys() | vars(config).keys()
    if "model_type" not in values:  # transformers writes that, beside many keys of no concern.
        for key in sorted(values.keys() - known - _FIXED.keys() - _HARMLESS):
            warn_once(f"{path}: {key} is not a setting of BERT's{did_you_mean(key, known)}")
    return config


def parse_config(values: dict[str, Any], origin: str) -> BertConfig:
    """Keys that do not affect pretraining are ignored, as other trainers ignore them."""
    kinds = {kind.model_type: kind for kind in (ClassicConfig, ModernConfig)}
    try:
        kind = kinds.get(str(values.get("model_type", "bert")))
        if kind is None:
            raise InputError(f"model_type {values['model_type']!r} must be 'bert' or 'modernbert'")
        width = values.get("hidden_size", kind.hidden_size)
        for key, supported in (_FIXED | {"embedding_size": width}).items():
            if values.get(key) not in (None, supported) and kind is ClassicConfig:
                raise InputError(
                    f"{key} {reprlib.repr(values[key])} is not supported; only {supported!r} is"
                )
        if kind is ModernConfig:
            values = values | _modern_keys(values)
        types = {field.name: field.type for field in dataclasses.fields(kind)}
        if not values.keys() & {*types, "model_type"} - {"vocab_size"}:
            raise InputError("it has none of a model config's keys, such as hidden_size")
        return kind(**{key: _as(types[key], values[key]) for key in values if key in types})
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


MOST_PADDING = 128
"""Rows that a trainer may have added to the vocabulary, for speed."""
_HUGE = 1e38
# Far above any BERT in use. Past them a slip would exhaust the memory before it gave an error.
_LARGEST = {
    "vocab_size": 1 << 22,
    "hidden_size": 1 << 15,
    "num_hidden_layers": 1 << 10,
    "intermediate_size": 1 << 18,
    "max_position_embeddings": 1 << 20,
    "type_vocab_size": 1 << 7,
}
# Keys by which BERT's relatives change the architecture, with the values that leave it BERT.
_FIXED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "use_relative_position": False,
    "relative_attention": False,
    "pre_layer_norm": False,
    "num_hidden_groups": None,
    "alibi_starting_size": None,
}
# In Google's and NVIDIA's own configs.
_HARMLESS = {"directionality", "embedding_size", "output_all_encoded_layers", "pad_token_id"} | {
    f"pooler_{key}"
    for key in ("fc_size", "num_attention_heads", "num_fc_layers", "size_per_head", "type")
}


def _as(kind: Any, value: Any) -> Any:
    """JSON does not tell 2 from 2.0, but transformers does."""
    whole = type(value) is int or (type(value) is float and value.is_integer())
    return kind(value) if whole and kind in (int, float) and abs(value) < _HUGE else value


def _modern_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Translate the spelling that transformers 5 writes into the original one."""
    keys: dict[str, Any] = {}
    scopes = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
    for key, kind in (("rope_parameters", dict), ("layer_types", list)):
        if not isinstance(values.get(key) or kind(), kind):
            raise InputError(f"{key} must be a {kind.__name__}, not {reprlib.repr(values[key])}")
    for layer_type, rope in (values.get("rope_parameters") or {}).items():
        plain = isinstance(rope, dict) and rope.get("rope_type", "default") == "default"
        if layer_type not in scopes or not plain:
            raise InputError(f"rope_parameters for {layer_type} must have rope_type 'default'")
        if "rope_theta" in rope:
            keys[scopes[layer_type]] = rope["rope_theta"]
    if values.get("rope_scaling"):
        raise InputError("rope_scaling is not supported")
    if layer_types := values.get("layer_types"):
        full = [index for index, name in enumerate(layer_types) if name == "full_attention"]
        every = full[1] if len(full) > 1 else len(layer_types)
        if full != list(range(0, len(layer_types), every)):
            raise InputError("layer_types must have full_attention at every nth layer from 0")
        keys["global_attn_every_n_layers"] = every
    return keys


def _check(name: str, value: Any, kind: Any) -> None:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is bool:
        valid, wanted = isinstance(value, bool), "true or false"
    elif kind is str:
        valid, wanted = value in list(ACTIVATIONS), f"one of {', '.join(ACTIVATIONS)}"
    elif kind is int:
        valid, wanted = number and isinstance(value, int) and value > 0, "a positive whole number"
    elif "dropout" in name:
        valid, wanted = number and 0 <= value < 1, "at least 0 and less than 1"
    else:
        valid, wanted = number and 0 < value < _HUGE, "a positive number"
    if valid and kind is int:
        most = _LARGEST.get(name, 1 << 20)
        valid, wanted = value <= most, f"at most {most:,}"
    if not valid:
        raise InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
