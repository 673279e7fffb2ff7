"""Writing a folder that transformers loads, tokenizer included."""

from pathlib import Path

from torch import Tensor

from codistill.checkpoint.huggingface import write_folder
from codistill.checkpoint.loading import SavedModel
from codistill.data.vocabulary import Vocabulary
from codistill.models.families import BertConfig, ModernConfig, RobertaConfig
from codistill.storage.outputs import output_folder
from codistill.utils.errors import logger
from codistill.utils.host import exit_on_signal
from codistill.utils.urls import Location


def export(saved: SavedModel, place: Location) -> None:
    weights = saved.fitted(saved.config, logger.warning)
    with exit_on_signal(), output_folder(place) as scratch:
        _write(saved, weights, scratch)


def _write(saved: SavedModel, weights: dict[str, Tensor], folder: Path) -> None:
    config, vocabulary = saved.config, saved.vocabulary
    extra = _token_ids(config, vocabulary) | saved.source_files.other_keys(config)
    write_folder(folder, config, weights, extra)
    saved.source_files.export(folder)

    if vocabulary is None:
        logger.warning(
            f"{saved.origin} has no vocabulary; pass --vocab_file to export a tokenizer too"
        )
        return
    vocabulary.export(folder, config.max_length, token_types=bool(config.token_types))


def _token_ids(config: BertConfig, vocabulary: Vocabulary | None) -> dict[str, int | None]:
    """Left out, these would default to ids of the family's published vocabulary."""
    roles = {"pad": "pad"}
    if isinstance(config, RobertaConfig | ModernConfig) or not config.unpadded:
        roles |= {"bos": "cls", "eos": "sep"}
    if isinstance(config, ModernConfig):
        roles |= {"cls": "cls", "sep": "sep"}
    ids = vocabulary.special_ids if vocabulary else {"pad": 0}
    return {f"{key}_token_id": ids.get(role) for key, role in roles.items()}
