"""Comparing an ONNX graph, as onnxruntime runs it, with the model in transformers."""

from itertools import chain, islice
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.onnx_model import ServedModel
from codistill.data.text.sample import sample_documents
from codistill.errors import InputError
from codistill.models.fallback_config import quiet_transformers

_SHAPES = ((1, 2), (1, 19), (8, 12), (3, 70), (2, 512))
"""Rows and tokens. The longest reaches past ModernBERT's local attention."""
_SENTENCES, _BATCH_SIZE = 64, 8
FP32_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.3
"""Of the outputs' size. The check is for a broken graph, and cannot stand in for a task's score."""


def open_session(path: Path) -> onnxruntime.InferenceSession:
    """On the CPU, with as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors are raised too, so its log would only repeat them.
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def random_batch(
    model: ServedModel, saved: SavedModel, rows: int, length: int
) -> dict[str, Tensor]:
    """The first row is full, and each later one has more padding."""
    generator, places = torch.Generator().manual_seed(length), torch.arange(length)
    lengths = torch.linspace(length, 2, rows).long()[:, None]
    real = places < lengths
    tokens = torch.randint(saved.config.vocab_size, (rows, length), generator=generator)
    second = real & (places >= lengths // 2) & ((saved.config.token_types or 0) > 1)
    pad = model.network.config.pad_token_id or 0
    inputs = (tokens.where(real, pad), real.long(), second.long())
    return dict(zip(model.input_names, inputs, strict=False))


def check_fp32(model: ServedModel, saved: SavedModel, path: Path) -> str:
    """Words for what was measured. It raises if the graph is not the model."""
    shapes = [(rows, min(length, saved.config.max_length)) for rows, length in _SHAPES]
    batches = [random_batch(model, saved, *shape) for shape in shapes]
    errors = []
    for name, (found, expected) in _outputs(model, saved, path, batches).items():
        errors.append(error := float((found - expected).abs().max() / _size(expected.abs().max())))
        if not error <= FP32_TOLERANCE:
            raise InputError(
                f"the ONNX graph of {saved.origin} failed its check, so nothing was exported: "
                f"{name} is off by {error:.2g} of its largest value, and may be by {FP32_TOLERANCE}"
            )
    return (
        f"matches the model to {max(errors):.1e} of its largest output, on padded batches of 1 to "
        f"{max(rows for rows, _ in shapes)} rows and {shapes[0][1]} to {shapes[-1][1]} tokens."
    )


def check_int8(model: ServedModel, saved: SavedModel, folder: Path, path: Path) -> str:
    """As `check_fp32`, but on real sentences, since the activations' ranges decide the error."""
    name = model.output_names[-1]
    found, expected = _outputs(model, saved, path, _sentences(model, folder))[name]
    error = float((found - expected).norm() / _size(expected.norm()))
    if not error <= INT8_TOLERANCE:
        raise InputError(
            f"the int8 graph of {saved.origin} failed its check, so nothing was exported: {name} "
            f"has a relative error of {error:.1%}, and may have {INT8_TOLERANCE:.0%}; "
            "use --format onnx without --int8"
        )
    words = f"has a relative error of {error:.1%} in {name}, on {_SENTENCES} English sentences"
    if not model.purpose:
        cosine = F.cosine_similarity(found, expected).mean()
        return f"{words}. Its mean cosine with the model's is {cosine:.4f}."
    if expected.shape[1] == 1:
        correlation = torch.cat([found, expected], 1).T.corrcoef()[0, 1]
        return f"{words}. Its correlation with the model's is {correlation:.4f}."
    same = (found.argmax(1) == expected.argmax(1)).float().mean()
    return f"{words}. It makes {same:.1%} of the model's predictions."


def _size(value: Tensor) -> Tensor:
    return value.clamp(min=1e-2)  # An untrained head's outputs are little more than rounding.


def _sentences(model: ServedModel, folder: Path) -> list[dict[str, Tensor]]:
    """Padded batches. A cross-encoder gets a query too, which every second sentence answers."""
    texts = list(islice(chain.from_iterable(sample_documents()), 0, 10 * _SENTENCES, 10))
    queries = [" ".join(texts[at - at % 2].split()[:6]) for at in range(len(texts))]
    with quiet_transformers() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    columns, batches = [queries, texts] if model.gives_one_score else [texts], []
    for start in range(0, len(texts), _BATCH_SIZE):
        rows = (column[start : start + _BATCH_SIZE] for column in columns)
        batch = tokenizer(*rows, padding=True, truncation=True, return_tensors="pt")
        batches.append({name: batch[name] for name in model.input_names})
    return batches


@torch.no_grad()
def _outputs(
    model: ServedModel, saved: SavedModel, path: Path, batches: list[dict[str, Tensor]]
) -> dict[str, tuple[Tensor, Tensor]]:
    """The graph's and the model's by name, with a row for each text or for each real token."""
    try:
        session = open_session(path)
        results = [session.run(None, {k: v.numpy() for k, v in each.items()}) for each in batches]
    except Exception as error:  # onnxruntime's errors have no common base.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"onnxruntime cannot run the graph of {saved.origin}, so nothing was exported: {reason}"
        ) from error
    found: dict[str, list[Tensor]] = {name: [] for name in model.output_names}
    expected: dict[str, list[Tensor]] = {name: [] for name in model.output_names}
    for batch, arrays in zip(batches, results, strict=True):
        real = batch["attention_mask"].bool()
        for name, array, own in zip(found, arrays, model(*batch.values()), strict=True):
            for rows, output in ((found, torch.from_numpy(array)), (expected, own)):
                rows[name].append(output[real] if output.ndim == 3 else output)
    return {name: (torch.cat(found[name]), torch.cat(expected[name])) for name in found}
