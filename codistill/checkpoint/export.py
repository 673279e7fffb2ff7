"""Writing a folder that transformers loads, tokenizer included."""

from pathlib import Path

from torch import Tensor

from codistill.checkpoint.huggingface import write_folder
from codistill.checkpoint.loading import SavedModel
from codistill.models.config import ModernConfig
from codistill.utils.errors import InputError, logger
from codistill.utils.host import exit_on_signal
from codistill.utils.storage import STAGING, staged


def export(saved: SavedModel, folder: Path) -> None:
    weights = saved.fitted(saved.config, logger.warning)
    with exit_on_signal(), staged(folder) as scratch:
        if any(path.name != STAGING for path in folder.iterdir()):
            raise InputError(f"{folder} is not empty; choose another --output_dir")
        _write(saved, weights, scratch)


def _write(saved: SavedModel, weights: dict[str, Tensor], folder: Path) -> None:
    config, vocabulary = saved.config, saved.vocabulary
    modern = isinstance(config, ModernConfig)
    token_ids: dict[str, int | None] = {
        "pad_token_id": vocabulary.ids["[PAD]"] if vocabulary else 0
    }
    if modern:  # Left out, these default to ids of ModernBERT's own vocabulary.
        for role, token in {"bos": "[CLS]", "cls": "[CLS]", "eos": "[SEP]", "sep": "[SEP]"}.items():
            token_ids[f"{role}_token_id"] = vocabulary.ids[token] if vocabulary else None
    write_folder(folder, config, weights, token_ids)

    if vocabulary is None:
        logger.warning(
            f"{saved.origin} has no vocabulary; pass --vocab_file to export a tokenizer too"
        )
        return
    vocabulary.export(folder, config.max_position_embeddings, token_types=not modern)
