"""Adding ONNX graphs to an exported folder, where optimum and sentence-transformers look."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic

from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.onnx_check import check_fp32, check_int8, random_batch
from codistill.checkpoint.onnx_model import ServedModel
from codistill.errors import InputError, explain

FP32_FILE, INT8_FILE = "onnx/model.onnx", "onnx/model_quantized.onnx"
_OPSET = 18
"""The oldest that torch's exporter writes without converting, so that older runtimes load it."""


def write_onnx(saved: SavedModel, folder: Path, int8: bool) -> list[str]:
    """`saved` is already in `folder`. The result has a sentence on each graph's check."""
    model = ServedModel(saved, folder)
    (folder / FP32_FILE).parent.mkdir()
    with _quiet():
        _trace(model, saved, folder / FP32_FILE)
    checks = [f"{FP32_FILE} {check_fp32(model, saved, folder / FP32_FILE)}"]
    if int8:
        with _quiet():
            quantize(folder / FP32_FILE, folder / INT8_FILE)
        checks.append(f"{INT8_FILE} {check_int8(model, saved, folder, folder / INT8_FILE)}")
    return checks


def quantize(source: Path, target: Path) -> None:
    graph = onnx.load(source)
    # The quantiser transposes some weights, and then trips over the shapes that torch noted.
    del graph.graph.value_info[:]
    # Without VNNI, products of full 8-bit weights overflow their 16-bit sums. So the weights get
    # 7 bits, and a scale for each channel wins back the precision.
    quantize_dynamic(graph, target, per_channel=True, reduce_range=True)


def _trace(model: ServedModel, saved: SavedModel, path: Path) -> None:
    example = random_batch(model, saved, rows=3, length=min(7, saved.config.max_length))
    axes = {0: "batch_size", 1: "sequence_length"}
    try:
        with model.without_unread_tokens():
            program = torch.onnx.export(
                model,
                tuple(example.values()),
                input_names=model.input_names,
                output_names=model.output_names,
                dynamic_shapes=((axes,) * len(example),),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        reason = explain(cause) or str(cause).strip().partition("\n")[0]
        raise InputError(f"torch cannot export {saved.origin} to ONNX: {reason}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It holds stack traces, with this machine's paths.
    program.save(path)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser give advice that is meant for their callers."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
