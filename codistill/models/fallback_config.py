"""The config of a masked language model for which we have no layers, and transformers has."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import torch

from codistill.errors import InputError, did_you_mean
from codistill.models.families import FAMILIES, BertConfig, check_value

# These tell how one copy was saved, or name code to fetch. So do keys that start with "_".
_PASSING = {
    "architectures",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "auto_map",
    "custom_pipelines",
    "attn_implementation",
    "experts_implementation",
}
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
_NO_LIMIT = 1 << 20


def lasting_keys(values: dict[str, Any]) -> dict[str, Any]:
    """The part of a config file that still holds after training."""
    return {k: v for k, v in values.items() if k not in _PASSING and not k.startswith("_")}


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """The library, without its own reports and progress bars, which every rank would print."""
    import transformers

    logs = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


@dataclass(frozen=True, kw_only=True)
class FallbackConfig(BertConfig):
    """The file's keys are kept as they are. The sizes are copies, for the trainer to read."""

    unpadded = False

    text: str
    """The JSON, as a string so that the config can be hashed."""
    class_name: str
    type_vocab_size: int
    skipped_positions: int

    def __post_init__(self) -> None:
        """transformers has checked it."""

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        values, kind = lasting_keys(values), _masked_lm_class(values["model_type"])
        try:
            with quiet_transformers(), torch.device("meta"):
                config = kind.config_class.from_dict(dict(values))
                sizes = {name: getattr(config, name, None) for name in _SIZES}
                sizes["max_position_embeddings"] = sizes["max_position_embeddings"] or _NO_LIMIT
                for name, size in sizes.items():
                    if size is None:
                        raise InputError(f"{kind.__name__} is not supported, as it has no {name}")
                    check_value(name, size, int, name)
                embeddings = getattr(kind(config).base_model, "embeddings", None)
        except InputError:
            raise
        except Exception as error:  # Each model has checks of its own, with no common base.
            cause = " ".join(str(error).split())
            raise InputError(f"transformers cannot build a {kind.__name__}: {cause}") from error
        # As in RoBERTa, a position table with a row for padding counts from the row after it.
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return cls(
            **sizes,  # type: ignore[arg-type]
            text=json.dumps(values, sort_keys=True),
            class_name=kind.__name__,
            type_vocab_size=getattr(config, "type_vocab_size", None) or 0,
            skipped_positions=0 if padding is None else padding + 1,
        )

    @property
    def model_type(self) -> str:  # type: ignore[override]
        return json.loads(self.text)["model_type"]

    @property
    def architecture(self) -> str:
        return self.class_name

    @property
    def first_position(self) -> int:
        return self.skipped_positions

    @property
    def network_class(self) -> Any:
        return _masked_lm_class(self.model_type)

    def network_config(self) -> Any:
        return self.network_class.config_class.from_dict(json.loads(self.text))

    def to_json(self) -> dict[str, Any]:
        return json.loads(self.text) | {"architectures": [self.architecture]}


def _masked_lm_class(model_type: object) -> Any:
    """Only classes that ship with transformers are found, so no model's own code ever runs."""
    try:
        import transformers
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
    except ImportError:
        raise InputError(
            f"model_type {model_type!r} is not one of {', '.join(FAMILIES)}; "
            "to run it through transformers, install the 'hf' extra"
        ) from None
    if (name := MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(str(model_type))) is None:
        raise InputError(
            f"model_type {model_type!r} is not a masked language model that transformers "
            f"{transformers.__version__} has, and code that comes with a model is never run"
            + did_you_mean(str(model_type), MODEL_FOR_MASKED_LM_MAPPING_NAMES)
        )
    return getattr(transformers, name)
