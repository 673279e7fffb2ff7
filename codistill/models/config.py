"""Reading a model's config, and what data it can take."""

import reprlib
from pathlib import Path
from typing import Any

from codistill.data.shards.hdf5 import Limits
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError, did_you_mean, warn_once
from codistill.models.fallback_config import FallbackConfig
from codistill.models.families import FAMILIES, HUGE, BertConfig, ClassicConfig, ModernConfig
from codistill.storage.files import read_json


def limits_of(*configs: BertConfig, vocabulary: Vocabulary | None = None) -> Limits:
    """What all of these models can take."""
    segments = [config.token_types for config in configs if config.token_types]
    return Limits(
        min(config.vocab_size for config in configs),
        min(config.max_length for config in configs),
        min(segments, default=None),
        vocabulary,
    )


def check_tokenizer(vocabulary: Vocabulary, config: BertConfig, model: str) -> list[str]:
    """Refuse a tokenizer that `model` cannot take, and return notices of one that fits it badly."""
    tokens, rows, notes = len(vocabulary), config.vocab_size, []
    if tokens > rows:
        raise InputError(
            f"the tokenizer has {tokens} tokens, but {model} has a vocab_size of {rows}; for a "
            "trained model, use its own tokenizer or call resize_token_embeddings in "
            "transformers, and for a new one, leave vocab_size out of the config"
        )
    if tokens < rows - MOST_PADDING:
        notes.append(
            f"{model} has a vocab_size of {rows}, but the tokenizer has only {tokens} tokens; "
            "check that it is the right one, or leave vocab_size out of a new model's config"
        )
    # transformers gives no position to the token that such a model takes for padding.
    if (padding := config.first_position - 1) not in (-1, vocabulary.special_ids["pad"]):
        notes.append(
            f"{config.architecture} takes token {padding} for padding, but the tokenizer pads with "
            f"{vocabulary.special_ids['pad']}; set pad_token_id to that in the config, or "
            f"transformers will number the positions otherwise in rows that hold token {padding}"
        )
    return notes


def read_config(path: Path, vocab_size: int | None = None) -> BertConfig:
    """Read a config file. `vocab_size` applies if the file gives none."""
    defaults = {"vocab_size": vocab_size} if vocab_size else {}
    config = parse_config(defaults | (values := read_json(path)), str(path))
    known = {"architectures", *config.to_json(), *config.json_fields()}
    if "model_type" not in values:  # transformers writes that, beside many keys of no concern.
        for key in sorted(values.keys() - known - _FIXED.keys() - _CAUSAL - _HARMLESS):
            warn_once(f"{path}: {key} is not a setting of BERT's{did_you_mean(key, known)}")
    return config


def parse_config(values: dict[str, Any], origin: str) -> BertConfig:
    """Keys that do not affect pretraining are ignored, as other trainers ignore them."""
    try:
        if values.get("quantization_config") or values.get("quantization"):
            raise InputError("the model is quantized; use the weights that it was made from")
        for key in filter(values.get, sorted(_CAUSAL)):
            raise InputError(f"{key} is not supported, since a masked LM attends both ways")
        kind = FAMILIES.get(str(values.get("model_type", "bert")))
        if kind is None:
            return FallbackConfig.parse(values)
        # transformers also takes the usual names for keys that a family spells otherwise.
        values = values | {
            key: values[name] for name, key in kind.spelling.items() if name in values
        }
        width = values.get(kind.spelling.get("hidden_size", "hidden_size"), kind.hidden_size)
        for key, supported in (_FIXED | {"embedding_size": width}).items():
            if values.get(key) not in (None, {}, supported) and issubclass(kind, ClassicConfig):
                only = f"; only {supported!r} is" if supported else f" in {kind.model_type}"
                raise InputError(f"{key} {reprlib.repr(values[key])} is not supported{only}")
        if kind is ModernConfig:
            values = values | _modern_keys(values)
        fields = kind.json_fields()
        if not values.keys() & {*fields, "model_type"} - {"vocab_size"}:
            raise InputError("it has none of a model config's keys, such as hidden_size")
        return kind(
            **{f.name: _as(f.type, values[key]) for key, f in fields.items() if key in values}
        )
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


MOST_PADDING = 128
"""Rows that a trainer may have added to the vocabulary, for speed."""
# Keys by which BERT's relatives change the architecture, with the values that leave it BERT.
_FIXED = {"position_embedding_type": "absolute"} | dict.fromkeys(
    """use_relative_position relative_attention pre_layer_norm num_hidden_groups alibi_starting_size
    sliding_window attention_window rope_parameters rope_scaling rope_theta rotary_emb_base
    pruned_heads""".split(),  # noqa: SIM905
    False,
)
_CAUSAL = {"is_decoder", "is_causal", "causal_mask", "add_cross_attention"}
# In Google's and NVIDIA's own configs.
_HARMLESS = {"directionality", "embedding_size", "output_all_encoded_layers", "pad_token_id"} | {
    f"pooler_{key}"
    for key in ("fc_size", "num_attention_heads", "num_fc_layers", "size_per_head", "type")
}


def _as(kind: Any, value: Any) -> Any:
    """JSON does not tell 2 from 2.0, but transformers does."""
    whole = type(value) is int or (type(value) is float and value.is_integer())
    return kind(value) if whole and kind in (int, float) and abs(value) < HUGE else value


def _modern_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Translate the spelling that transformers 5 writes into the original one."""
    keys: dict[str, Any] = {}
    scopes = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
    for key, kind in (("rope_parameters", dict), ("layer_types", list)):
        if not isinstance(values.get(key) or kind(), kind):
            raise InputError(f"{key} must be a {kind.__name__}, not {reprlib.repr(values[key])}")
    for layer_type, rope in (values.get("rope_parameters") or {}).items():
        plain = isinstance(rope, dict) and all(
            key == "rope_theta" or value == "default" for key, value in rope.items()
        )
        if layer_type not in scopes or not plain:
            raise InputError(
                f"rope_parameters for {layer_type} must have rope_type 'default', and "
                "only rope_theta besides"
            )
        if "rope_theta" in rope:
            keys[scopes[layer_type]] = rope["rope_theta"]
    if values.get("rope_scaling"):
        raise InputError("rope_scaling is not supported")
    if type(reach := values.get("sliding_window")) is int:  # It overrules local_attention.
        keys["local_attention"] = 2 * reach
    if layer_types := values.get("layer_types"):
        full = [index for index, name in enumerate(layer_types) if name == "full_attention"]
        every = full[1] if len(full) > 1 else len(layer_types)
        if full != list(range(0, len(layer_types), every)):
            raise InputError("layer_types must have full_attention at every nth layer from 0")
        keys["global_attn_every_n_layers"] = every
    return keys
