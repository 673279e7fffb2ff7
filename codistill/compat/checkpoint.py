"""One `.pt` file: its weights, its peer's, and its optimizer's moments."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from codistill.checkpoint.pickles import load_pickle
from codistill.errors import InputError, logger

_FILE_NAME = re.compile(r"(?P<prefix>phase[12]_)?ckpt_(?P<count>\d+)\.pt(\.(?P<team>\d+))?")
_MOMENT_NAMES = [("exp_avg", "exp_avg_sq"), ("momentum", "velocity"), ("next_m", "next_v")]
_UNDECAYED = re.compile("bias|gamma|beta|LayerNorm")
_NEVER_TRAINED = re.compile(r"(qkv|position_ids|decoder\.bias)$")
_COPIES = re.compile(r"(qkv|decoder\.(weight|bias))$")

Named = dict[str, Tensor]


def checkpoint_files(folder: Path, prefix: str | None = None) -> list[tuple[int, dict[int, Path]]]:
    """The number in their names and each team's file, newest first.

    Of MLPerf's files, only those with this `prefix` count, if one is given.
    """
    found: dict[tuple[str, int], dict[int, Path]] = {}
    for path in folder.glob("*ckpt_*.pt*"):
        name = _FILE_NAME.fullmatch(path.name)
        if name and (not prefix or name["prefix"] in (prefix, None)):
            key = name["prefix"] or "", int(name["count"])
            found.setdefault(key, {})[int(name["team"] or 0)] = path
    return [(key[1], found[key]) for key in sorted(found, reverse=True)]


class Checkpoint:
    """Everything keeps the file's own names."""

    def __init__(self, path: Path) -> None:
        self.path, self.contents = path, load_pickle(path)
        if not isinstance(self.contents, Mapping):
            self.contents = {}
        self.model = _tensors(self.contents.get("model", self.contents))
        self.peer = _tensors(self.contents.get("another_model"))
        if not self.model:
            raise InputError(f"{path} holds no weights: expected a dictionary with a 'model'")

    def weights(self) -> Named:
        """With the fp32 masters where there are any, since fp16 training rounds the others."""
        masters = self.contents.get("master params")
        if not masters:
            return self.model
        try:
            exact = self._named(list(self._trained().values()), masters, "master weights")
        except InputError as error:
            logger.warning(f"{error}; using its 'model' weights")
            return self.model
        # A tied decoder, or a stack of query, key and value, would repeat the rounded values.
        return {name: t for name, t in self.model.items() if not _COPIES.search(name)} | exact

    def moments(self) -> tuple[int, Named, Named]:
        """The count of updates, and each parameter's first and second moment."""
        trained, optimizer = self._trained(), self.contents["optimizer"]
        states = [optimizer.get("state", {}).get(key, {}) for key in trained]
        for pair in _MOMENT_NAMES:
            if all(set(pair) <= set(state) for state in states):
                first, second = (
                    self._named(list(trained.values()), [s[key] for s in states], "moments")
                    for key in pair
                )
                group = optimizer["param_groups"][0]
                return int(group.get("step", states[0].get("step", 0))), first, second
        raise self._unmatched("moments", "some parameters have none that we know")

    def _trained(self) -> dict[Any, str]:
        """The optimizer's key for each parameter, in its groups' order, and that one's name."""
        try:
            groups = self.contents["optimizer"]["param_groups"]
            keys = [key for group in groups for key in group["params"]]
        except (KeyError, TypeError):
            raise self._unmatched("optimizer state", "it has no parameter groups") from None
        names = [name for name in self.model if not _NEVER_TRAINED.search(name)]
        if len(keys) < len(names):
            names = [name for name in names if not name.endswith("decoder.weight")]
        decayed = [name for name in names if not _UNDECAYED.search(name)]
        sizes = [len(group["params"]) for group in groups]
        if set(sizes) == {1} and all("name" in group for group in groups):
            by_bare_name = {name.removeprefix("module."): name for name in names}
            names = [by_bare_name.get(g["name"].removeprefix("module."), "") for g in groups]
        elif sizes == [len(decayed), len(names) - len(decayed)]:
            names = decayed + [name for name in names if _UNDECAYED.search(name)]
        elif sizes != [len(names)]:
            raise self._unmatched("optimizer state", f"its groups have {sizes[:4]} parameters")
        return dict(zip(keys, names, strict=True))

    def _named(self, names: list[str], tensors: list[Any], what: str) -> Named:
        shapes = [self.model[name].shape if name in self.model else () for name in names]
        if [getattr(tensor, "shape", None) for tensor in tensors] != shapes:
            raise self._unmatched(what, "their shapes differ")
        return dict(zip(names, tensors, strict=True))

    def _unmatched(self, what: str, why: str) -> InputError:
        return InputError(f"cannot match the {what} in {self.path} to its weights: {why}")


def _tensors(values: object) -> Named:
    items = values.items() if isinstance(values, Mapping) else ()
    return {str(name): value for name, value in items if isinstance(value, Tensor)}
