"""Pictures in a folder for each class. Teams that draw from one stream see the same pixels."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from codistill import Teams

Key = tuple[int, int | None]
"""A picture's number, and the seed of its crop. Without a seed it is cropped in the middle."""


class ImageFolder(Dataset):
    def __init__(
        self, root: Path, size: int, least_area: float, classes: list[str] | None = None
    ) -> None:
        suffixes = Image.registered_extensions()
        found = sorted(path.relative_to(root) for path in root.glob("[!.]*/**/[!.]*"))
        self.paths = [path for path in found if path.suffix.lower() in suffixes]
        if not self.paths:
            raise ValueError(f"no pictures in {root}; expected a folder of them for each class")
        names = {path.parts[0] for path in self.paths}
        self.classes = classes or sorted(names)
        if unknown := names - set(self.classes):
            raise ValueError(f"{root} has classes that training lacks: {sorted(unknown)[:5]}")
        self.labels = {name: label for label, name in enumerate(self.classes)}
        self.root, self.size, self.least_area = root, size, least_area

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, key: Key) -> tuple[Tensor, int]:
        path, seed = self.paths[key[0]], key[1]
        try:
            image = Image.open(self.root / path).convert("RGB")
        except OSError as error:
            raise ValueError(f"cannot read {self.root / path}: {error}") from None
        area, x, y, flip = (
            (0.75, 0.5, 0.5, 1) if seed is None else np.random.default_rng(seed).random(4)
        )
        side = min(image.size) * (self.least_area + area * (1 - self.least_area)) ** 0.5
        left, top = x * (image.width - side), y * (image.height - side)
        box = left, top, min(image.width, left + side), min(image.height, top + side)
        pixels = np.array(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))
        pixels = pixels[:, ::-1] if flip < 0.5 else pixels
        scaled = pixels.transpose(2, 0, 1).astype(np.float32, order="C") / 64 - 2
        return torch.from_numpy(scaled), self.labels[path.parts[0]]


def training_batches(
    count: int, size: int, steps: int, teams: Teams, stream: Callable[[int], tuple[int, ...]]
) -> Iterator[list[Key]]:
    """This rank's part of each step's batch, from the stream that is named for that step."""
    shuffled = None
    for step in range(steps):
        epoch, batch = divmod(step, count // (size * teams.team_size))
        if shuffled != (seed := (*stream(step), epoch)):
            shuffled, random = seed, np.random.default_rng(seed)
            keys = np.stack((random.permutation(count), random.integers(1 << 62, size=count)), 1)
        first = (batch * teams.team_size + teams.team_rank) * size
        yield [(index, crop) for index, crop in keys[first : first + size].tolist()]
