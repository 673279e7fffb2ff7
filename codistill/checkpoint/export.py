"""Writing a folder that transformers loads, tokenizer included."""

from pathlib import Path

from codistill.checkpoint.card import Card, Scores, write_card
from codistill.checkpoint.huggingface import write_folder
from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.names import encoder_prefix, to_transformers
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.distributed.host import exit_on_signal
from codistill.errors import InputError, logger
from codistill.models.families import BertConfig, ModernConfig, RobertaConfig
from codistill.storage.outputs import output_folder
from codistill.storage.urls import Location


def export(
    saved: SavedModel, place: Location, *scores: Scores, onnx: bool = False, int8: bool = False
) -> list[str]:
    """Every saved weight is written, and a head that was not saved is left out.

    The model card has the `scores`, after any that the run or an earlier card knows. `onnx` adds
    a graph, and `int8` a quantised one too. The result says what their checks measured.
    """
    if int8 and saved.vocabulary is None:
        raise InputError(
            f"--int8 needs a tokenizer, but {saved.origin} has none; pass --vocab_file"
        )
    checks = []
    with exit_on_signal(), output_folder(place) as scratch:
        write_model(saved, scratch)
        if onnx or int8:
            from codistill.checkpoint.onnx_export import write_onnx

            checks = write_onnx(saved, scratch, int8)
        section = ["## ONNX", *checks] if checks else []
        write_card(scratch, Card.of_model(saved).scored(*scores), section)
    return checks


def write_model(saved: SavedModel, folder: Path, max_length: int | None = None) -> None:
    """`max_length` is for the tokenizer, if that is less than the model takes."""
    config, vocabulary = saved.config, saved.vocabulary
    tensors = to_transformers(saved.fitted(config) | saved.left_over(config), config)
    classes = _architectures(saved)
    if classes == [config.class_for("Model")] and not saved.task_head:
        tensors = {k.removeprefix(encoder_prefix(config)): v for k, v in tensors.items()}
    values = _token_ids(config, vocabulary) | config.to_json()
    values |= saved.source_files.other_keys(config) | {"architectures": classes}
    if "id2label" in values:  # An earlier task's count would override the names.
        values.pop("num_labels", None)
    write_folder(folder, tensors, values)
    saved.source_files.export(folder)

    if vocabulary is None:
        logger.warning(
            f"{saved.origin} has no vocabulary; pass --vocab_file to export a tokenizer too"
        )
        return
    if not max_length and (saved.task_head or saved.source_files.modules):  # It was trained so.
        max_length = min(
            vocabulary.settings.get("model_max_length") or config.max_length, config.max_length
        )
    vocabulary.export(folder, max_length or config.max_length, token_types=bool(config.token_types))


def _architectures(saved: SavedModel) -> list[str]:
    """The class that has a place for the heads that the model really has."""
    config, source = saved.config, saved.source_files.config.get("architectures")
    if saved.task_head and source:
        return source
    if "mlm" in saved.lacking_heads:
        return source or [config.class_for("Model")]
    return [(config.without_next_sentence() if saved.lacking_heads else config).architecture]


def _token_ids(config: BertConfig, vocabulary: Vocabulary | None) -> dict[str, int | None]:
    """Left out, these would default to ids of the family's published vocabulary."""
    roles = {"pad": "pad"}
    if isinstance(config, RobertaConfig | ModernConfig) or not config.unpadded:
        roles |= {"bos": "cls", "eos": "sep"}
    if isinstance(config, ModernConfig):
        roles |= {"cls": "cls", "sep": "sep"}
    ids = vocabulary.special_ids if vocabulary else {"pad": 0}
    return {f"{key}_token_id": ids.get(role) for key, role in roles.items()}
