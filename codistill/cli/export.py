"""Write one team's model, its tokenizer and a model card as a folder that transformers loads.

For serving, the folder can hold ONNX graphs too, which are checked against the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from codistill.cli.model_choice import ModelChoice
from codistill.errors import InputError
from codistill.options.fields import option
from codistill.options.flags import parse
from codistill.storage.urls import Location

_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript", "transformers")


@dataclass(frozen=True, kw_only=True)
class Config(ModelChoice):
    output_dir: Location = option("a new or empty folder")
    format: Literal["transformers", "onnx"] | None = option(
        "onnx adds onnx/model.onnx (default: transformers, or onnx with --int8)", None
    )
    int8: bool = option("add onnx/model_quantized.onnx too, which is faster on a CPU", False)

    def __post_init__(self) -> None:
        if self.int8 and self.format == "transformers":
            raise InputError("--int8 applies only with --format onnx")


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "export", __doc__)
    onnx = config.int8 or config.format == "onnx"
    if onnx and (missing := [name for name in _ONNX_PACKAGES if not find_spec(name)]):
        flag = "--int8" if config.int8 else "--format onnx"
        raise InputError(f"{flag} needs {', '.join(missing)}; install the 'onnx' extra")
    from codistill.checkpoint.export import export

    saved = config.open()
    for check in export(saved, config.output_dir, onnx=onnx, int8=config.int8):
        print(check)
    print(f"exported {saved.origin} to {config.output_dir}")
