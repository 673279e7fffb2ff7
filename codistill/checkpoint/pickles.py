"""Reading torch's pickles without running anything that they hold."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from codistill.errors import InputError

_MOST_STAND_INS = 64


class _Inert:
    """Takes the place of a pickled class or function, such as a DataLoader, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_pickle(path: Path) -> Any:
    """Tensors and plain containers come through. Anything else is left as an empty object."""
    stand_ins: dict[str, Any] = {}
    while True:
        try:
            with (
                torch.serialization.safe_globals(
                    [(kind, name) for name, kind in stand_ins.items()]
                ),
                warnings.catch_warnings(action="ignore"),
            ):
                return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # A damaged pickle can raise nearly anything.
            refused = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if not refused or refused[1] in stand_ins or len(stand_ins) == _MOST_STAND_INS:
                raise InputError(f"cannot read {path}: {_cause(error)}") from error
            stand_ins[refused[1]] = type("Inert", (_Inert,), {})


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno != 22:
        return error.strerror or str(error)
    if blocked := re.search(r"GLOBAL (\S+) whose module", str(error)):
        return f"it would run {blocked[1]}"
    return "it is cut short, or is not a checkpoint that torch saved"
